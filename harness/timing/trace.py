"""The default timer: how long the device was busy with a call, from a CUPTI trace."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch._C._profiler import _ExperimentalConfig
from torch.autograd.profiler import profile
from torch.profiler import DeviceType

from narrowbench.harness.records.results import Activity
from narrowbench.harness.timing import Call, Sampler, Step, Timing
from narrowbench.harness.timing.host import Pace
from narrowbench.harness.timing.spans import (
    IncompleteTraceError,
    between_markers,
    busy_us,
    from_first_start,
    split_calls,
)

# The profiler drops events that seem to lie outside its run, and the two clocks can disagree.
# Each attempt leaves a wider margin at both ends.
_MARGINS_S = (0.001, 0.01, 0.1)
# Names of template kernels run to several kilobytes.
_NAME_LIMIT = 200
# Without this option, an event does not say how its kernel was launched, and two tiles of one
# Triton kernel look alike. torch 2.9 lacks it.
_DETAILS = "expose_kineto_event_metadata"
_OPTIONS: dict[str, Any] = (
    {_DETAILS: True} if _DETAILS in str(_ExperimentalConfig.__init__.__doc__) else {}
)

_Result = TypeVar("_Result")


def trace_sampler(run: Call, pace: Pace) -> Sampler:
    def sample(count: int, prepare: Call) -> Timing:
        def attempt(margin_s: float) -> Timing:
            trace = _trace([(prepare, run)] * count, margin_s)
            calls = split_calls(trace.activities, count)
            return Timing(
                samples_us=[busy_us(call) for call in calls],
                last_result=trace.last_result,
                kernels=trace.in_detail(sorted(calls, key=busy_us)[count // 2]),
            )

        timing, faults = _with_retries(attempt)
        return replace(timing, notes=[f"traced again: {fault}" for fault in faults])

    return sample


def trace_calls(steps: list[Step]) -> list[list[Activity]]:
    """Give what each call launched. The calls need not be alike."""

    def attempt(margin_s: float) -> list[list[Activity]]:
        trace = _trace(steps, margin_s)
        return list(map(trace.in_detail, between_markers(trace.activities, len(steps))))

    return _with_retries(attempt)[0]


def _with_retries(attempt: Callable[[float], _Result]) -> tuple[_Result, list[str]]:
    faults: list[str] = []
    for margin_s in _MARGINS_S:
        try:
            return attempt(margin_s), faults
        except IncompleteTraceError as fault:
            faults.append(str(fault))
    raise IncompleteTraceError(f"{faults[-1]}, in the last of {len(faults)} failed attempts")


class _Trace:
    def __init__(self, results: Any, last_result: Any) -> None:
        origin, self.last_result = results.trace_start_ns(), last_result
        self._events = [
            event
            for event in results.events()
            if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
        ]
        self.activities = [
            Activity(
                name=event.name()[:_NAME_LIMIT],
                start_us=(event.start_ns() - origin) / 1000,
                end_us=(event.end_ns() - origin) / 1000,
            )
            for event in self._events
        ]

    def in_detail(self, call: list[Activity]) -> list[Activity]:
        """Add to a call's kernels how each was launched.

        Reading that is slow, so only a call that is kept gets it.
        """
        events = dict(zip(map(id, self.activities), self._events, strict=True))
        return call and from_first_start([_as_launched(item, events[id(item)]) for item in call])


def _as_launched(activity: Activity, event: Any) -> Activity:
    details = event.metadata_json() if _OPTIONS else ""

    def numbers(name: str) -> int | None:
        found = re.search(rf'"{name}": *\[?([\d, ]*\d)', details)
        return math.prod(map(int, found[1].split(","))) if found else None

    return replace(
        activity,
        threads=numbers("block"),
        registers=numbers("registers per thread"),
        shared_bytes=numbers("shared memory"),
    )


class OpenTrace:
    """Traces whatever this process launches between two calls."""

    def start(self) -> None:
        self._profiler = _profiler() if torch.cuda.is_available() else None
        if self._profiler:
            self._profiler.__enter__()

    def stop(self) -> list[Activity]:
        if not self._profiler:
            return []
        self._profiler.__exit__(None, None, None)
        return _Trace(self._profiler.kineto_results, None).activities


def _profiler() -> profile:
    config = _ExperimentalConfig(**_OPTIONS)
    return profile(use_device="cuda", use_kineto=True, use_cpu=False, experimental_config=config)


def _trace(steps: list[Step], margin_s: float) -> _Trace:
    with _profiler() as profiler:
        time.sleep(margin_s)
        for prepare, run in steps:
            prepare()
            _mark()
            result = run()
            torch.cuda.synchronize()
            _mark()
        time.sleep(margin_s)
    return _Trace(profiler.kineto_results, result)


def _mark() -> None:
    torch.cuda._sleep(1)
    # Waiting keeps a kernel with programmatic dependent launch from overlapping the marker.
    torch.cuda.synchronize()
