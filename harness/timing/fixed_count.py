"""A given, small number of samples by the default method, for a search that ranks many rivals."""

import time
from collections.abc import Callable

import torch

from narrowbench.harness.timing import Call
from narrowbench.harness.timing.host import Pace
from narrowbench.harness.timing.power import BURST_S, Rest
from narrowbench.harness.timing.trace import trace_sampler

_FIRST_BURST = 3


def fixed_count_sampler(
    device: torch.device, make_cold: Call
) -> Callable[[Call, int], list[float]]:
    """Make a function that times a call a given number of times, in microseconds.

    The call must have been made before.
    """
    return _OnGpu(make_cold) if device.type == "cuda" else _on_host


def _on_host(run: Call, count: int) -> list[float]:
    samples = []
    for _ in range(count):
        start = time.perf_counter()
        run()
        samples.append((time.perf_counter() - start) * 1e6)
    return samples


class _OnGpu:
    def __init__(self, make_cold: Call) -> None:
        self._make_cold, self._rest, self._worked_s = make_cold, Rest(), 0.0

    def __call__(self, run: Call, count: int) -> list[float]:
        sampler = trace_sampler(run, Pace(0, 0))  # A trace has no use for the pace.
        samples: list[float] = []
        while len(samples) < count:
            burst = max(1, int(BURST_S * 1e6 / min(samples))) if samples else _FIRST_BURST
            self._rest(self._worked_s)
            batch = sampler(min(burst, count - len(samples)), self._make_cold).samples_us
            samples, self._worked_s = samples + batch, sum(batch) / 1e6
        return samples
