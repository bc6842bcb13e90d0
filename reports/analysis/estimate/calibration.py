"""What has been fitted to the measurements on one GPU. `matrix/calibrations.json` holds these."""

from dataclasses import dataclass, field
from typing import Any

from narrowbench.reports.analysis.estimate.work import Work


@dataclass(frozen=True, kw_only=True)
class Ceilings:
    """The rates of a plain copy and of a large product, as measured."""

    gb_s: float
    bf16_tflops: float
    fp8_tflops: float

    def tflops_for(self, kernel: str) -> float:
        return self.fp8_tflops if kernel.startswith(("fp8", "int8")) else self.bf16_tflops


@dataclass(frozen=True, kw_only=True)
class KernelFit:
    fixed_us: float
    memory_share: float  # Of the copy's rate.
    math_share: float  # Of the product's.
    idle_rows: float  # Of a tile.
    overlap: float  # At 1, the times for memory and arithmetic add up. At infinity, one hides.
    host_us: float = 0  # To launch it.
    error: float | None = None  # Of the layer's output: the format's and the kernel's together.
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)  # The least and most measured.
    borrowed_from: str | None = None  # The GPU that it was measured on, if that is another.

    def time_us(self, work: Work, gb_s: Any, tflops: Any) -> Any:
        """Give its time under these ceilings. The work and the ceilings may be arrays."""
        streamed = work.bytes + self.idle_rows * work.bytes_of_a_row
        memory = streamed / (1e3 * gb_s * self.memory_share)
        flops = work.flops + self.idle_rows * work.flops_of_a_row
        math = flops / (1e6 * tflops * self.math_share)
        both = (memory**self.overlap + math**self.overlap) ** (1 / self.overlap)
        return self.fixed_us + both + work.other_bytes / (1e3 * gb_s)


@dataclass(frozen=True, kw_only=True)
class ServerFit:
    """What a whole engine adds to its lone layers, with its default flags."""

    gpu: str  # That the servers ran on.
    block_us: float = 0  # Norms and other small kernels, less what a CUDA graph saves.
    slowdown: float = 1  # At the power limit, of a kernel that keeps the tensor cores busy.
    host_block_us: float = 0  # In a step outside a graph, beside the kernels' own launches.
    format_host_us: dict[str, float] = field(default_factory=dict)  # Where a format's is far more.
    reserve_bytes: int = 0  # Neither weights nor cache.
    captured_tokens: int = 0
    step_tokens: int = 1


@dataclass(frozen=True, kw_only=True)
class Miss:
    """How far some estimates were from the measurements, as a fraction of those."""

    mean: float
    worst: float
    count: int
    models: list[str]


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """The misses on whole servers, each of a model that was left out of the fit."""

    gpu: str
    models: list[str]
    decode: Miss | None
    prefill: Miss | None
    tokens_per_second: Miss | None
    cache_tokens: Miss | None


@dataclass(frozen=True, kw_only=True)
class EngineFit:
    vendor: str
    kernels: dict[str, KernelFit]
    server: ServerFit
    accuracy: Accuracy | None = None


@dataclass(frozen=True, kw_only=True)
class StoredAdvice:
    model: str
    tp_size: int
    env: str
    command: str
    is_from_servers: bool  # If not, it is from lone layers.
    is_within_noise: bool = False  # Its gain over the default is.
    lossy_command: str | None = None


@dataclass(frozen=True, kw_only=True)
class Calibration:
    gpu: str
    capability: str
    memory_bytes: int
    ceilings: Ceilings
    engines: dict[str, EngineFit]  # By environment.
    advice: list[StoredAdvice] = field(default_factory=list)
