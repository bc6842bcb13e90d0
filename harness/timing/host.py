"""The host clock: the timer of CPU runs, the cost of a launch, and the loop that vendors use."""

import math
import statistics
import time
from dataclasses import dataclass

import torch

from narrowbench.harness.timing import Call, Sampler, Timing

WARM_UP_CALLS = 10
_CPU_CALLS = 10
# Long enough to hide the wait for the GPU at either end.
_LOOP_S = 0.001


@dataclass(frozen=True)
class Pace:
    launch_s: float  # Until the call returns.
    call_s: float  # Until the GPU has finished too.


def time_on_host(run: Call) -> Timing:
    samples, result = [], None
    for _ in range(_CPU_CALLS):
        start = time.perf_counter()
        result = run()
        samples.append(round((time.perf_counter() - start) * 1e6, 3))
    return Timing(samples_us=samples, last_result=result)


def warm_up(run: Call) -> Pace:
    """Warm a call up, and give its pace.

    This counts calls, not time, so that a slow first call cannot use it up.
    """
    launches, calls = [], []
    for _ in range(WARM_UP_CALLS):
        start = time.perf_counter()
        run()
        launches.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        calls.append(time.perf_counter() - start)
    return Pace(statistics.median(launches), statistics.median(calls))


def loop_sampler(run: Call, pace: Pace) -> Sampler:
    """Make a sampler that times loops of calls on the host.

    A sample is the mean over a loop: the GPU's time or the launch's, whichever is more.
    """
    calls = math.ceil(_LOOP_S / pace.call_s)

    def sample(count: int, prepare: Call) -> Timing:
        samples = []
        for _ in range(count):
            prepare()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                result = run()
            torch.cuda.synchronize()
            samples.append(round((time.perf_counter() - start) * 1e6 / calls, 3))
        return Timing(samples_us=samples, last_result=result)

    return sample
