"""The GPU timer: how long the device was busy with a call, with L2 cold, after a rest."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from harness.records.results import Activity, Clocks
from harness.timing import Timing
from harness.timing.host import time_on_host
from harness.timing.spans import IncompleteTraceError, busy_us, from_first_start, split_calls

CALLS = 30
ATTEMPTS = 3
# Long enough for an H100 to leave its power cap after the check's float64 products.
REST_S = 0.3
# The profiler drops events that seem to end after it stops, and the two clocks can disagree.
_TRACE_MARGIN_S = 0.01
# Names of template kernels run to several kilobytes.
_NAME_LIMIT = 200


class TraceTimer:
    def __init__(self, flush_buffer: torch.Tensor, read_clocks: Callable[[], Clocks]) -> None:
        self._flush_buffer = flush_buffer
        self._read_clocks = read_clocks

    def __call__(self, run: Callable[[], Any]) -> Timing:
        # These calls also warm up. They are made outside the profiler, which slows launches.
        launches = time_on_host(run, settle=torch.cuda.synchronize).samples_us
        return replace(_retried(lambda: self._trace(run)), host_us=statistics.median(launches))

    def _trace(self, run: Callable[[], Any]) -> Timing:
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            time.sleep(REST_S)
            before = self._read_clocks()
            for _ in range(CALLS):
                # A read empties L2. A write would leave dirty lines for the kernel to evict.
                self._flush_buffer.sum()
                _mark()
                result = run()
                torch.cuda.synchronize()
                _mark()
            after = self._read_clocks()
            time.sleep(_TRACE_MARGIN_S)
        calls = split_calls(_device_activities(profiler), CALLS)
        return Timing(
            samples_us=[busy_us(call) for call in calls],
            last_result=result,
            kernels=from_first_start(sorted(calls, key=busy_us)[CALLS // 2]),
            clocks_before=before,
            clocks_after=after,
        )


def _retried(attempt: Callable[[], Timing]) -> Timing:
    """CUPTI can lose events, above all on its first use in a process."""
    faults: list[str] = []
    for _ in range(ATTEMPTS):
        try:
            return replace(attempt(), notes=[f"traced again: {fault}" for fault in faults])
        except IncompleteTraceError as fault:
            faults.append(str(fault))
    raise IncompleteTraceError(f"{faults[-1]}, in the last of {ATTEMPTS} failed attempts")


def _mark() -> None:
    torch.cuda._sleep(1)
    # Waiting keeps a kernel with programmatic dependent launch from overlapping the marker.
    torch.cuda.synchronize()


def _device_activities(profiler: Any) -> list[Activity]:
    results = profiler.profiler.kineto_results
    origin = results.trace_start_ns()
    return [
        Activity(
            name=event.name()[:_NAME_LIMIT],
            start_us=(event.start_ns() - origin) / 1000,
            end_us=(event.end_ns() - origin) / 1000,
        )
        for event in results.events()
        if event.device_type().name == "CUDA" and not event.is_user_annotation()
    ]
