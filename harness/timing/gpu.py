"""Time a call on a GPU: warm up, reach the power state, then sample until the median is tight."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch

from narrowbench.harness.records.results import Clocks, Method
from narrowbench.harness.timing import Call, Sampler, Timing, stopping
from narrowbench.harness.timing.binaries import with_spills
from narrowbench.harness.timing.events import event_sampler
from narrowbench.harness.timing.graph import graph_sampler
from narrowbench.harness.timing.host import WARM_UP_CALLS, Pace, loop_sampler, warm_up
from narrowbench.harness.timing.nvml import Monitor
from narrowbench.harness.timing.power import BURST_S, Load, Rest, spin_mhz
from narrowbench.harness.timing.trace import trace_sampler

SAMPLERS: dict[str, Callable[[Call, Pace], Sampler]] = {
    "trace": trace_sampler,
    "graph": graph_sampler,
    "events": event_sampler,
    "host": loop_sampler,
}


class GpuTimer:
    def __init__(self, method: Method, flush_buffer: torch.Tensor, monitor: Monitor) -> None:
        self._method, self._flush_buffer, self._monitor = method, flush_buffer, monitor
        self._rest = Rest()

    def __call__(self, run: Call) -> Timing:
        pace = warm_up(run)
        load = Load(run, pace) if self._method.power == "sustained" else None
        sampler = SAMPLERS[self._method.timer](run, pace)
        joules = load.heat(self._monitor) if load else None
        timing = self._sample(sampler, pace, load)
        host_us, kernels = round(pace.launch_s * 1e6, 3), with_spills(timing.kernels)
        return replace(timing, host_us=host_us, joules=joules, kernels=kernels)

    def _sample(self, sampler: Sampler, pace: Pace, load: Load | None) -> Timing:
        def prepare() -> None:
            if load:
                load.between_samples()
            if self._method.cache == "cold":
                # A read empties L2. A write would leave dirty lines for the kernel to evict.
                self._flush_buffer.sum()

        samples: list[float] = []
        notes: list[str] = []
        before, rest_s, spent_s = None, 0.0, 0.0
        sample_s, worked_s = pace.call_s, WARM_UP_CALLS * pace.call_s
        while count := stopping.more_samples(samples, sample_s):
            if not load:
                count = min(count, max(1, int(BURST_S / pace.call_s)))
                rest_s += self._rest(worked_s)
            before = before or self._clocks(spin_mhz() if load else self._rest.mhz)
            start = time.perf_counter()
            batch = sampler(count, prepare)
            spent_s += time.perf_counter() - start
            samples, notes = samples + batch.samples_us, notes + batch.notes
            worked_s = sum(batch.samples_us) / 1e6
            # At first this would mostly be the profiler's start.
            if len(samples) >= stopping.USUAL_SAMPLES:
                sample_s = spent_s / len(samples)
        return replace(
            batch,
            samples_us=samples,
            notes=list(dict.fromkeys(notes)),
            clocks_before=before,
            clocks_after=self._clocks(spin_mhz()),
            rest_s=None if load else round(rest_s, 4),
        )

    def _clocks(self, measured_mhz: float) -> Clocks:
        return replace(self._monitor.clocks(), measured_mhz=round(measured_mhz))
