"""What `narrowbench advise` was asked. A run stores it, so that the advice can be made again."""

from dataclasses import dataclass, field, replace
from typing import Literal

from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.tiles import TunedTiles

# A server decodes at most about this many sequences in one step. A larger step is prefill.
MOST_DECODED = 256

# A lone attention layer's cache holds at most this many tokens, so that its check fits any GPU.
_MOST_CACHED = 1 << 19
_LEAST_PREFILL, _MOST_PREFILL = 512, 8192

Phase = Literal["decode", "prefill"]


@dataclass(frozen=True, kw_only=True)
class Traffic:
    prompt_tokens: int = 1000
    output_tokens: int = 128
    users: list[int] = field(default_factory=lambda: [1, 16, 128])

    def __post_init__(self) -> None:
        if min(self.prompt_tokens, self.output_tokens - 1, min(self.users, default=0)) < 1:
            raise ValueError("it needs users, a prompt, and an output of two tokens or more")

    @property
    def context(self) -> int:
        """Give a sequence's tokens halfway through its output."""
        return self.prompt_tokens + self.output_tokens // 2

    @property
    def decodes(self) -> list[int]:
        """Give the sequences of its decode steps."""
        return sorted({min(users, MOST_DECODED) for users in self.users})

    @property
    def prefills(self) -> list[int]:
        """Give the tokens of a step that has one prompt, and of one that has four."""
        one = max(_LEAST_PREFILL, 1 << (self.prompt_tokens - 1).bit_length())
        return sorted({min(count * one, _MOST_PREFILL) for count in (1, 4)})


@dataclass(frozen=True, kw_only=True)
class AskedLayer:
    name: str
    kind: Literal["dense", "moe", "attention"]
    format: str
    count: int  # Of its uses in one step.
    may_be_folded: bool = False  # Into another kernel by an engine, so that a trace lacks it.
    # Where an engine may fuse the shared expert: the layer that has it, or one that this replaces.
    fusion: Literal["fused", "apart"] | None = None
    op: str | None = None  # None if no flag is measured for it.
    case: Case = field(default_factory=dict)  # All but the number of tokens.

    def at(self, tokens: int) -> Case:
        if self.kind != "attention":
            return {describe(self.op or "").axes[0]: tokens, **self.case}
        context = int(self.case["context"])
        if phase_of(tokens) == "decode":
            return {"m": max(1, min(tokens, _MOST_CACHED // context)), "q": 1, **self.case}
        return {"m": 1, "q": tokens, **self.case, "context": max(tokens, context)}


@dataclass(frozen=True, kw_only=True)
class AdviceRequest:
    model: str
    is_local: bool  # Whether a server needs the model's path, which results never hold.
    tp_size: int
    ep_size: int
    layers: list[AskedLayer]
    left_out: list[str]
    tokens: list[int]  # Of each step. In a mix, a repeated one counts that often.
    is_mix: bool
    rounds: int  # The fewest that a backend needs, to be advised.
    with_slow: bool = False
    revision: str | None = None  # On Hugging Face. The model's name ends in it, after an @.
    side_file_method: str | None = None  # Of quantisation, where a server must be told it.
    needs_own_code: bool = False
    traffic: Traffic | None = None
    # The same layers in other formats, which only the engines' defaults run, in one round.
    alternatives: list[AskedLayer] = field(default_factory=list)
    # What a server would load, as in `ServerJob`. Without any, only lone layers are measured.
    files: dict[str, str] = field(default_factory=dict)
    weight_bytes: int = 0  # Of one GPU's share, with the embedding and the output head.
    tiles: TunedTiles | None = None  # To try on a server.

    def __post_init__(self) -> None:
        counts = [*self.tokens, *(layer.count for layer in self.layers), self.rounds]
        if not (self.tokens and self.layers) or min(counts) < 1:
            raise ValueError("it needs layers and tokens, and every count must be positive")

    @property
    def steps(self) -> list[int]:
        return sorted(set(self.tokens))

    def as_served(self, *, is_fused: bool) -> "AdviceRequest":
        """Give the request with only the layers that an engine runs."""
        unused = "apart" if is_fused else "fused"
        return replace(self, layers=[layer for layer in self.layers if layer.fusion != unused])

    @property
    def has_servers(self) -> bool:
        return bool(self.files and self.traffic)

    @property
    def sample_steps(self) -> list[int]:
        """Give a usual decode and a usual prefill among its steps, as far as it has them."""
        decodes = [tokens for tokens in self.steps if phase_of(tokens) == "decode"]
        return decodes[len(decodes) // 2 :][:1] + self.steps[len(decodes) :][:1]


def phase_of(tokens: int) -> Phase:
    return "decode" if tokens <= MOST_DECODED else "prefill"
