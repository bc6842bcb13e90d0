"""What passes between the host and a worker that starts a whole engine, for `advise --verify`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from narrowbench.harness.records.advice_request import Phase
from narrowbench.harness.records.results import Activity


@dataclass(frozen=True, kw_only=True)
class WantedStep:
    phase: Phase
    tokens: int  # New ones: one for each sequence in decode, or those of one prompt.
    context: int = 0  # The tokens that each sequence has cached already.
    is_captured: bool  # By a server, in a CUDA graph.
    kernels: list[str]  # All that the measured layers launched.
    main_kernels: list[str]  # The longest of each layer.


@dataclass(frozen=True, kw_only=True)
class EngineJob:
    vendor: str
    config: dict[str, Any]  # For config.json.
    side_files: dict[str, Any]
    arguments: list[str]
    variables: dict[str, str]
    steps: list[WantedStep]
    loading: list[str] = field(default_factory=list)  # Arguments that the checkpoint needs.
    runs_flashinfer: bool = False  # For its experts, even if no flag asks for that.

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "EngineJob":
        return replace(cls(**fields), steps=[WantedStep(**step) for step in fields["steps"]])

    @property
    def autotunes(self) -> bool:
        """Tell whether FlashInfer's tuning is on.

        It takes long, so it is on only where FlashInfer's kernels run.
        """
        return self.runs_flashinfer or any(word.startswith("flashinfer") for word in self.arguments)


@dataclass(frozen=True)
class KernelSum:
    launches: int = 0
    time_us: float = 0


def sums_by_function(kernels: Iterable[Activity]) -> dict[str, KernelSum]:
    """Sum the launches and the time of each function. A template's instances count as one."""
    sums: dict[str, KernelSum] = {}
    for kernel in kernels:
        name = re.sub(r"^void |\(anonymous namespace\)::|[<(].*", "", kernel.name).strip()
        old = sums.get(name, KernelSum())
        time_us = round(old.time_us + kernel.end_us - kernel.start_us, 3)
        sums[name] = KernelSum(old.launches + 1, time_us)
    return sums


@dataclass(frozen=True, kw_only=True)
class TracedStep:
    tokens: int
    wall_us: float
    device_us: float
    layers_us: float  # The part of that in the measured layers' kernels.
    missing_kernels: list[str]
    functions: dict[str, KernelSum] = field(default_factory=dict)  # Of those kernels.
