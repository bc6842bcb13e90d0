"""The default timer: how long the device was busy with a call, from a CUPTI trace."""

import time
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.profiler import profile
from torch.profiler import DeviceType

from narrowbench.harness.records.results import Activity
from narrowbench.harness.timing import Call, Sampler, Timing
from narrowbench.harness.timing.host import Pace
from narrowbench.harness.timing.spans import (
    IncompleteTraceError,
    busy_us,
    from_first_start,
    split_calls,
)

# The profiler drops events that seem to lie outside its run, and the two clocks can disagree.
# Each attempt leaves a wider margin at both ends.
_MARGINS_S = (0.001, 0.01, 0.1)
# Names of template kernels run to several kilobytes.
_NAME_LIMIT = 200


def trace_sampler(run: Call, pace: Pace) -> Sampler:
    def sample(count: int, prepare: Call) -> Timing:
        faults: list[str] = []
        for margin_s in _MARGINS_S:
            try:
                timing = _trace(run, count, prepare, margin_s)
                return replace(timing, notes=[f"traced again: {fault}" for fault in faults])
            except IncompleteTraceError as fault:
                faults.append(str(fault))
        raise IncompleteTraceError(f"{faults[-1]}, in the last of {len(faults)} failed attempts")

    return sample


def _trace(run: Call, count: int, prepare: Call, margin_s: float) -> Timing:
    with profile(use_device="cuda", use_kineto=True, use_cpu=False) as profiler:
        time.sleep(margin_s)
        for _ in range(count):
            prepare()
            _mark()
            result = run()
            torch.cuda.synchronize()
            _mark()
        time.sleep(margin_s)
    calls = split_calls(_device_activities(profiler.kineto_results), count)
    return Timing(
        samples_us=[busy_us(call) for call in calls],
        last_result=result,
        kernels=from_first_start(sorted(calls, key=busy_us)[count // 2]),
    )


def _mark() -> None:
    torch.cuda._sleep(1)
    # Waiting keeps a kernel with programmatic dependent launch from overlapping the marker.
    torch.cuda.synchronize()


def _device_activities(results: Any) -> list[Activity]:
    origin = results.trace_start_ns()
    return [
        Activity(
            name=event.name()[:_NAME_LIMIT],
            start_us=(event.start_ns() - origin) / 1000,
            end_us=(event.end_ns() - origin) / 1000,
        )
        for event in results.events()
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
    ]
