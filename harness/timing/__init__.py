"""Timers. Each gives raw samples; statistics are left to the reports."""

from dataclasses import dataclass, field
from typing import Any

from harness.records.results import Activity, Clocks


@dataclass(frozen=True, kw_only=True)
class Timing:
    samples_us: list[float]
    last_result: Any  # What the last timed call returned, to be checked.
    host_us: float | None = None
    kernels: list[Activity] = field(default_factory=list)
    clocks_before: Clocks | None = None
    clocks_after: Clocks | None = None
    notes: list[str] = field(default_factory=list)
