"""What a call does: the kernels that it launches on a GPU, or torch's operators on a CPU."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.profiler import profile

from narrowbench.harness.records.results import Activity
from narrowbench.harness.timing import Call, Step
from narrowbench.harness.timing.spans import busy_us
from narrowbench.harness.timing.trace import trace_calls


@dataclass(frozen=True)
class Work:
    # Calls with the same signature ran the same code, whatever their sizes.
    signature: frozenset[Hashable]
    launches: int
    busy_us: float = 0.0  # A CPU's time is too unsteady to tell anything.

    @classmethod
    def of(cls, call: list[Activity]) -> "Work":
        return cls(frozenset(item.tiling for item in call), len(call), busy_us(call))


def observe(device: torch.device, steps: list[Step]) -> list[Work]:
    if device.type == "cuda":
        return list(map(Work.of, trace_calls(steps)))
    return [_operators(*step) for step in steps]


def _operators(prepare: Call, run: Call) -> Work:
    prepare()
    with profile(use_kineto=True, record_shapes=True) as profiler:
        run()
    results: Any = profiler.kineto_results
    # Integers are sizes, but a float is a constant of the code.
    operators = [
        (event.name(), *event.dtypes(), *(x for x in event.concrete_inputs() if type(x) is float))
        for event in results.events()
    ]
    return Work(frozenset(map(repr, operators)), len(operators))
