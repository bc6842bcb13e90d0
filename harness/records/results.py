"""The three kinds of line in a results folder. docs/results.md describes each field.

Stored results must open in every later release: add only fields that have a default, and
raise FORMAT_VERSION, with a migration, for any other change.
"""

from dataclasses import asdict, dataclass, field, replace
from typing import Literal, get_args

from narrowbench.harness.records.advice_request import AdviceRequest
from narrowbench.harness.records.cells import Cell, Device
from narrowbench.harness.records.reasons import Reason
from narrowbench.harness.records.servers import Latency, ServerFacts

FORMAT_VERSION = 1
# In a plan, or in a report. The whole matrix has under a thousand cells.
MOST_MEASUREMENTS = 1_000_000

Status = Literal["ok", "wrong", "unsupported", "error", "timeout"]
FAILURES: tuple[Status, ...] = ("wrong", "error", "timeout")
# How far an adapter is proven: it has passed on such a GPU, or only the contract check, or neither.
EvidenceLevel = Literal["hardware", "contract", "none"]


@dataclass(frozen=True, kw_only=True)
class Method:
    """How times were taken. Times from different methods are never compared."""

    timer: str
    cache: str
    power: str


Timer = Literal["trace", "graph", "events", "host"]
Cache = Literal["cold", "warm"]
Power = Literal["burst", "sustained"]
TIMERS: tuple[Timer, ...] = get_args(Timer)
# These time many calls back to back, with no chance to empty the cache between them.
WARM_TIMERS = ("graph", "host")
# The default on each device.
METHODS: dict[Device, Method] = {
    "cuda": Method(timer="trace", cache="cold", power="burst"),
    "cpu": Method(timer="host", cache="warm", power="uncontrolled"),
}


@dataclass(frozen=True, kw_only=True)
class PlannedEnvironment:
    """A pin of the matrix, under its resolved name."""

    name: str
    vendor: str
    version: str
    lock_digest: str
    libraries: list[str]


@dataclass(frozen=True, kw_only=True)
class Weight:
    name: str
    n: int
    k: int
    count: int | None = None  # Of its uses in a forward pass, unless that is one for each block.
    format: str = "bf16"
    # What else a case must have to be this layer, such as `experts` and `activation`.
    case: dict[str, int | str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class PlannedAttention:
    count: int
    case: dict[str, int | str]  # Its heads, and any window, sinks or latent part.


@dataclass(frozen=True, kw_only=True)
class PlannedModel:
    """One GPU's share of a model that has `layers` blocks."""

    name: str
    tp_size: int
    layers: int
    weights: list[Weight]
    ep_size: int = 1
    # The operations that multiply by a weight in each format. Without any, every one with a weight.
    ops: dict[str, list[str]] = field(default_factory=dict)
    attention: list[PlannedAttention] = field(default_factory=list)  # Empty unless all is known.


@dataclass(frozen=True, kw_only=True)
class Run:
    """The plan, written before anything is measured."""

    format: int = FORMAT_VERSION
    kind: Literal["run"] = "run"
    run: str
    started: str
    narrowbench_version: str
    narrowbench_commit: str | None
    harness_digest: str
    device: Device
    gpu: str | None
    method: Method
    environments: list[PlannedEnvironment]
    plan: list[Cell]
    lift_gates: bool = False
    models: list[PlannedModel] = field(default_factory=list)
    harness_files: dict[str, str] = field(default_factory=dict)
    user_files: dict[str, str] = field(default_factory=dict)
    max_rounds: int | None = None  # A noisy cell may have rounds past the plan's, up to this one.
    question: AdviceRequest | None = None  # Of a run that `advise` made.
    slow_left_out: list[str] = field(default_factory=list)  # What --slow adds, as "suite impl".

    @property
    def has_advice(self) -> bool:
        """Tell whether `advise` made it. A plan of only servers has a question for their model."""
        return self.question is not None and not all(cell.is_server for cell in self.plan)


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """The card that a worker saw. A value that NVML would not give is null."""

    name: str
    capability: str
    card: str
    memory_bytes: int | None = None
    driver: str | None = None
    power_limit_w: float | None = None
    max_sm_mhz: int | None = None
    max_memory_mhz: int | None = None
    peak_gb_s: float | None = None
    l2_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A package that is not installed as the lock says. Null means absent."""

    package: str
    locked: str | None
    installed: str | None


@dataclass(frozen=True, kw_only=True)
class Process:
    """The provenance of one worker process."""

    format: int = FORMAT_VERSION
    kind: Literal["process"] = "process"
    run: str
    process: str
    env: str
    runner: str
    image_id: str | None
    lock_digest: str
    gpu: Gpu | None
    python: str
    cuda: str | None
    nvcc: str | None
    packages: dict[str, str]
    lock_differences: list[Difference]
    # The version of NVIDIA's forward-compatibility libraries, if they stood in for the driver's.
    cuda_compat: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Clocks:
    """The GPU's state at one moment."""

    sm_mhz: int | None = None
    memory_mhz: int | None = None
    power_w: float | None = None
    temperature_c: int | None = None
    throttle_reasons: list[str] | None = None
    other_processes: int | None = None
    measured_mhz: int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Activity:
    """A kernel, copy or fill, timed from the start of its call's first one."""

    name: str
    start_us: float
    end_us: float
    # Of a kernel. They tell apart the tilings that share a name.
    threads: int | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    local_bytes: int | None = None  # Of a thread's stack, which holds the registers that spill.

    @property
    def tiling(self) -> tuple[str, int | None, int | None, int | None]:
        """Give a key that is equal for two launches of the same code, whatever their sizes."""
        return self.name, self.threads, self.registers, self.shared_bytes


@dataclass(frozen=True, kw_only=True, slots=True)
class Measurement(Cell):
    """The outcome of one cell. An error that is not finite is null."""

    format: int = FORMAT_VERSION
    kind: Literal["measurement"] = "measurement"
    run: str
    process: str | None = None
    timer: str
    cache: str
    power: str
    op_revision: int | None = None
    input_digest: str | None = None

    status: Status
    cause: Reason | None = None
    reason: str | None = None  # The cause, as a sentence.
    notes: list[str] = field(default_factory=list)
    # By name, the vendor's known limits that it has, and those whose probes it passed after all.
    caveats: list[str] = field(default_factory=list)
    caveats_passed: list[str] = field(default_factory=list)
    library: str | None = None
    dispatched: str | None = None  # The kernel that an engine's layer chose.
    lacked_kernel: str | None = None  # What it would have chosen, had it FlashInfer's cubins.
    needs_compat: bool = False  # Whether it ran only by the forward-compatibility libraries.
    tuned: bool | None = None
    evidence: EvidenceLevel | None = None
    check_seed: int | None = None
    probe: str | None = None  # The one that it failed.
    unranked: str | None = None  # Why a right kernel's time is not to be set against the others'.
    host_bound: bool | None = None

    flops: int | None = None
    bytes_moved: int | None = None
    input_bytes: int | None = None
    output_bytes: int | None = None
    math_dtype: str | None = None

    samples_us: list[float] = field(default_factory=list)
    host_us: float | None = None
    kernels: list[Activity] = field(default_factory=list)
    clocks_before: Clocks | None = None
    clocks_after: Clocks | None = None
    rest_s: float | None = None
    joules: float | None = None
    plan_us: float | None = None  # What an engine does once in a step, outside the timed call.
    wall_s: float | None = None
    server: ServerFacts | None = None
    latency: Latency | None = None

    kernel_error: float | None = None
    worst_row_error: float | None = None
    worst_element_error: float | None = None
    format_error: float | None = None
    calc_diff: float | None = None
    residual_sketch: str | None = None

    @classmethod
    def pending(cls, cell: Cell, method: Method, run: str) -> "Measurement":
        """Make the row of a cell that has no outcome yet. Until then, it counts as an error."""
        return cls(**asdict(cell), **asdict(method), run=run, status="error")

    def ended(self, status: Status, cause: Reason) -> "Measurement":
        """Give the row with this outcome, and write the sentence for its cause."""
        return replace(self, status=status, cause=cause, reason=str(cause))


Record = Run | Process | Measurement
