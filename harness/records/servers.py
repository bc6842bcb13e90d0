"""What a worker needs to start a server, and what it reports of one."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ServerJob:
    vendor: str
    files: dict[str, str]  # The texts of config.json, and of a quantisation file beside it.
    arguments: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    tile_files: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a started engine has settled on."""

    captured_tokens: int  # Of the largest step with a prompt that it replays from a CUDA graph.
    step_tokens: int  # The most in one step.
    cache_tokens: int


@dataclass(frozen=True, kw_only=True)
class ServerFacts(Limits):
    start_s: float


@dataclass(frozen=True, kw_only=True)
class Latency:
    """What a user waits, at the median."""

    first_token_ms: float
    token_ms: float
