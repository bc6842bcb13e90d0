"""What a user asked to measure, as typed."""

from dataclasses import dataclass, field

from harness.records.cells import Device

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
