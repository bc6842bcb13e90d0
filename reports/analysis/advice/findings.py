"""The advice itself. `advice.json` holds these records as they are."""

from dataclasses import dataclass, field
from typing import Literal

from narrowbench.harness.records.engine_steps import KernelSum
from narrowbench.reports.analysis.advice.backend_results import Fault, FaultKind
from narrowbench.reports.analysis.advice.engines import ServerSettings

Verdict = (
    Literal["default", "advised", "same", "faster", "mixed", "tie", "inconclusive", "slower"]
    | FaultKind
)
DEFAULT, ADVISED = "default", "advised"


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
    is_slow_to_launch: bool  # So that a lead on the device is not advised.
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
class CommandLine:
    """One way to start the engine."""

    purpose: str  # DEFAULT, ADVISED, or the phase that it is best for.
    command: str
    settings: ServerSettings
    choices: dict[str, str]  # By flag, where it is not the default.
    steps: list[Step]
    # Numbers of tokens at which it trades places with the launch that it is an alternative to.
    crossings: list[int]
    mix_speedup: float | None = None
    mix_speedup_interval: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class StepChange:
    """A step of the real engine, beside the same step with the default flags."""

    time_us: float
    change_us: float | None
    change_interval: tuple[float, float] | None
    predicted_change_us: float | None


@dataclass(frozen=True, kw_only=True)
class PredictionGap:
    """The kernel that does most to put a step's prediction off, in the direction that it is off."""

    kernel: str
    predicted: KernelSum
    traced: KernelSum


@dataclass(frozen=True, kw_only=True)
class CheckedStep:
    tokens: int
    # The time of the measured layers on the device.
    predicted_us: float
    traced_us: float
    gap: PredictionGap | None  # None where the two are near.
    device: StepChange


@dataclass(frozen=True, kw_only=True)
class Check:
    """What `--verify` found for one launch, on the cut-down model."""

    purpose: str
    blocks: int
    starts: int
    failure: str | None
    missing_kernels: list[str]
    is_slower: bool  # Than the default, beyond the noise, at what the launch is for.
    steps: list[CheckedStep]

    @property
    def holds(self) -> bool:
        return not (self.failure or self.missing_kernels or self.is_slower)


@dataclass(frozen=True, kw_only=True)
class EngineAdvice:
    env: str
    command: str  # The advised one.
    tune_command: str
    captured_tokens: int
    launches: list[CommandLine]  # The default first. Without an ADVISED one, it is the advice.
    flags: list[FlagFinding]
    left_out: list[str]
    checks: list[Check] = field(default_factory=list)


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
    mix: list[int] | None
    engines: list[EngineAdvice]
