"""What a user asked to measure, as typed."""

from dataclasses import dataclass, field
from pathlib import Path

from narrowbench.harness.records.cases import Shape
from narrowbench.harness.records.cells import Device


@dataclass(frozen=True, kw_only=True)
class Selection:
    device: Device = "cuda"
    suites: list[str] = field(default_factory=list)
    impls: list[str] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    tp_sizes: list[int] = field(default_factory=list)
    ep_sizes: list[int] = field(default_factory=list)
    ms: list[int] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    quick: bool = False
    with_those_on_request: bool = False  # Of the implementations, even if `impls` names none.
    with_slow: bool = False
    trusts_resumed: bool = False  # Whether a resumed run may bring a lock that is new here.
    kernels: list[Path] = field(default_factory=list)
    matrix: Path | None = None
