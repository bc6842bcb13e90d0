"""Timers. Each gives raw samples; statistics are left to the reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from narrowbench.harness.records.results import Activity, Clocks

Call = Callable[[], Any]
Step = tuple[Call, Call]  # What to do first, unobserved, and then the call to observe.


@dataclass(frozen=True, kw_only=True)
class Timing:
    samples_us: list[float]
    last_result: Any  # What the last timed call returned, to be checked.
    host_us: float | None = None
    kernels: list[Activity] = field(default_factory=list)
    clocks_before: Clocks | None = None
    clocks_after: Clocks | None = None
    rest_s: float | None = None
    joules: float | None = None
    notes: list[str] = field(default_factory=list)


# Takes a number of samples, and calls its second argument ahead of each.
Sampler = Callable[[int, Call], Timing]
