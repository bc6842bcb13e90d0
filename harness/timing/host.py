"""The host clock: the timer of CPU runs, and the cost of launching a GPU call."""

import time
from collections.abc import Callable
from typing import Any

from harness.timing import Timing

_CALLS = 10


def time_on_host(run: Callable[[], Any], settle: Callable[[], None] = lambda: None) -> Timing:
    """Time calls one by one. `settle` runs between them, off the clock."""
    samples, result = [], None
    for _ in range(_CALLS):
        start = time.perf_counter_ns()
        result = run()
        samples.append((time.perf_counter_ns() - start) / 1000)
        settle()
    return Timing(samples_us=samples, last_result=result)
