"""What a user asked to measure, as typed."""

from dataclasses import dataclass, field
from pathlib import Path

from harness.records.cells import Device
from matrix.errors import UsageError

# Kernels take each dimension as a 32-bit integer.
MAX_DIMENSION = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Selection:
    device: Device = "cuda"
    suites: list[str] = field(default_factory=list)
    impls: list[str] = field(default_factory=list)
    shapes: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    tp_sizes: list[int] = field(default_factory=list)
    ms: list[int] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    quick: bool = False
    kernels: list[Path] = field(default_factory=list)
    matrix: Path | None = None


@dataclass(frozen=True, kw_only=True)
class Where:
    """The options that say how a plan runs here, and change nothing in it."""

    out: Path | None = None
    resume: bool = False
    runner: str = "auto"
    pythons: list[str] = field(default_factory=list)
    gpu: str | None = None
    timeout_s: float = 900
    jobs: int | None = None
    verbose: bool = False

    def __post_init__(self) -> None:
        if not self.timeout_s > 0:
            raise UsageError(f"--timeout must be more than 0, not {self.timeout_s:g}")
