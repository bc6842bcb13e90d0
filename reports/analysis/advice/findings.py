"""The advice itself. `advice.json` holds these records as they are."""

from dataclasses import dataclass, field
from typing import Literal

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.harness.records.servers import ServerFacts
from narrowbench.reports.analysis.advice.backend_results import Fault, FaultKind
from narrowbench.reports.analysis.advice.engines import ServerSettings

Verdict = (
    Literal["default", "advised", "same", "faster", "mixed", "tie", "inconclusive", "slower"]
    | FaultKind
)
DEFAULT, ADVISED, LOSSY, TRIED = "default", "advised", "lossy", "tried"
# The flags without which the engine is wrong or does not start, if the advice has others too.
REQUIRED = "required"
TILES_STAND_IN = "TILES"  # For the path of the folder from `tune`, since results hold no paths.


@dataclass(frozen=True, kw_only=True)
class Step:
    """The time of some layers in one step of the engine, on the device."""

    phase: str
    tokens: int
    time_us: float
    time_interval: tuple[float, float] | None
    device_us: float
    # Over the default.
    speedup: float | None
    speedup_interval: tuple[float, float] | None


@dataclass(frozen=True, kw_only=True)
class BackendFinding:
    value: str
    verdict: Verdict
    fault: Fault | None
    needs_slow: bool  # The option, which was not given.
    rounds: int
    kernel_error: float | None
    format_error: float | None
    rounding: str | None
    caveats: list[str]
    needs_compat: bool
    lacked_kernel: str | None
    is_untuned: bool
    steps: list[Step]


@dataclass(frozen=True, kw_only=True)
class FlagFinding:
    flag: str
    layers: str
    is_tunable: bool
    backends: list[BackendFinding]  # The default first.


@dataclass(frozen=True, kw_only=True)
class Served:
    """What a server gives so many users."""

    users: int
    tokens_per_second: float
    first_token_ms: float
    token_ms: float
    is_measured: bool  # If not, it is scaled from one GPU's share of the model.
    starts: int
    start_rates: list[float]  # The tokens a second in each.
    is_steady: bool  # Whether its rate settled in every start.
    # Of the tokens a second, over the default's.
    speedup: float | None
    speedup_interval: tuple[float, float] | None
    search_tokens_per_second: float  # In the start by which it was chosen.


@dataclass(frozen=True, kw_only=True)
class TracedStep:
    phase: str
    tokens: int
    wall_us: float
    device_us: float
    parts_us: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class CommandLine:
    """One way to start the engine."""

    purpose: str  # DEFAULT, ADVISED, LOSSY, TRIED, or the phase that its layers are best for.
    command: str
    settings: ServerSettings
    choices: dict[str, str]  # By flag, where it is not the default.
    steps: list[Step]
    # Numbers of tokens at which it trades places with the launch that it is an alternative to.
    crossings: list[int]
    mix_speedup: float | None = None
    mix_speedup_interval: tuple[float, float] | None = None
    is_lossy: bool = False
    added_errors: dict[str, float] = field(default_factory=dict)  # By the lossy flag.
    # From a real server.
    served: list[Served] = field(default_factory=list)
    server: ServerFacts | None = None
    traced: list[TracedStep] = field(default_factory=list)
    failure: str | None = None
    # Whether it beats the line that it is offered in place of, beyond the noise between starts.
    is_gain_sure: bool | None = None


@dataclass(frozen=True, kw_only=True)
class FormatFinding:
    """A BF16 model's weights in one format, as lone layers under the engine's default."""

    format: str
    weight_bytes: int
    error: float | None  # None if its layers were checked on inputs that the format holds exactly.
    steps: list[Step]  # Their speedups are over BF16.


@dataclass(frozen=True, kw_only=True)
class Check:
    """What `--verify` found for one launch."""

    purpose: str
    blocks: int
    starts: int
    failure: str | None
    missing_kernels: list[str]
    is_slower: bool  # Than the line that it would replace, beyond the noise.
    gains_too_little: bool = False  # To be worth its flags.
    steps: list[TracedStep]

    @property
    def holds(self) -> bool:
        return not (self.failure or self.missing_kernels or self.is_slower)


@dataclass(frozen=True, kw_only=True)
class EngineAdvice:
    env: str
    command: str  # The advised one.
    tune_command: str
    captured_tokens: int | None  # By default, if a server said so.
    launches: list[CommandLine]  # The default first. Without an ADVISED one, it is the advice.
    flags: list[FlagFinding]
    left_out: list[str]
    checks: list[Check] = field(default_factory=list)
    formats: list[FormatFinding] = field(default_factory=list)
    pp_size: int = 1
    tiles_left_out: str | None = None  # Why no server got the tiles from `tune`.
    is_finished: bool = True  # Whether every server that was to be tried has been.

    def launch(self, purpose: str) -> CommandLine | None:
        return next((item for item in self.launches if item.purpose == purpose), None)

    @property
    def advised(self) -> CommandLine:
        return self.launch(ADVISED) or self.launches[0]


@dataclass(frozen=True, kw_only=True)
class Advice:
    model: str
    needs_own_code: bool  # Whether the commands let the engine run code of the model's.
    needs_path: bool  # Whether the commands have the model's name where its path belongs.
    tp_size: int
    ep_size: int
    gpu: str | None
    memory_bytes: int | None
    weight_bytes: int  # Of the measured layers, on one GPU.
    model_bytes: int  # Of all the weights on one GPU, or the same if the run did not store that.
    mix: list[int] | None
    traffic: Traffic | None
    engines: list[EngineAdvice]
