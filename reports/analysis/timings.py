"""What the rounds of a right cell come to: its time and rates, and the state of the GPU."""

import statistics
from typing import NamedTuple

from narrowbench.harness.records.results import Activity, Clocks, Gpu, Measurement
from narrowbench.reports.analysis import noise


class Speed(NamedTuple):
    time_us: float
    time_low_us: float | None
    time_high_us: float | None
    round_times: list[float]
    samples_us: list[list[float]]
    tflops: float | None
    gb_s: float | None
    above_peak: bool
    joules: float | None
    host_us: float | None
    plan_us: float | None
    host_bound: bool
    trace: list[Activity]
    kernel_count: int | None
    unranked: str | None


class Conditions(NamedTuple):
    sm_mhz: int | None
    other_processes: int | None
    throttle_reasons: str | None
    throttled: bool


def speed(rounds: list[Measurement], gpu: Gpu | None) -> Speed:
    first = rounds[0]
    samples, round_times, joules, host_times, plan_times = [], [], [], [], []
    host_bound, unranked = False, None
    for row in rounds:
        samples.append(row.samples_us)
        round_times.append(_median(row.samples_us))
        if row.joules is not None:
            joules.append(row.joules)
        if row.host_us is not None:
            host_times.append(row.host_us)
        if row.plan_us is not None:
            plan_times.append(row.plan_us)
        host_bound |= bool(row.host_bound)
        unranked = unranked or row.unranked or None
    time_us = _median(round_times)
    low, high = (len(rounds) > 1 and noise.time_of(round_times).interval()) or (None, None)
    tflops = first.flops / time_us / 1e6 if first.flops else None
    gb_s = first.bytes_moved / time_us / 1e3 if first.bytes_moved else None
    peak = gpu and gpu.peak_gb_s
    above_peak = bool(first.cache == "cold" and gb_s and peak and gb_s > peak)
    return Speed(
        time_us,
        low,
        high,
        round_times,
        samples,
        tflops,
        gb_s,
        above_peak,
        _median(joules) if joules else None,
        _median(host_times) if host_times else None,
        _median(plan_times) if plan_times else None,
        host_bound,
        first.kernels,
        len(first.kernels) or None,
        unranked,
    )


def conditions(rounds: list[Measurement], gpu: Gpu | None) -> Conditions:
    reasons: set[str] = set()
    clocks, others, throttled = [], [], False
    for row in rounds:
        for state in filter(None, (row.clocks_before, row.clocks_after)):
            if state.sm_mhz:
                clocks.append(state.sm_mhz)
            if state.other_processes is not None:
                others.append(state.other_processes)
            if state.throttle_reasons:
                reasons.update(state.throttle_reasons)
                throttled |= not _is_at_top(state, gpu)
    return Conditions(
        min(clocks) if clocks else None,
        max(others) if others else None,
        ", ".join(sorted(reasons)) if reasons else None,
        throttled,
    )


def _is_at_top(state: Clocks, gpu: Gpu | None) -> bool:
    """Tell whether the measured clock is near the GPU's top one.

    That overrules NVML's reasons, which outlast the throttling.
    """
    top = gpu and gpu.max_sm_mhz
    return bool(top and state.measured_mhz and state.measured_mhz >= 0.95 * top)


def _median(values: list[float]) -> float:
    # Most lists here hold one value.
    return values[0] if len(values) == 1 else statistics.median(values)
