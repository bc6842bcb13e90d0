"""CUDA events around each call, as Triton's `do_bench` has them."""

from typing import Any

import torch

from narrowbench.harness.timing import Call, Sampler, Timing
from narrowbench.harness.timing.host import Pace

LAUNCH_BOUND = "launch-bound: the GPU waited for the host, and the time includes that"


def event_pair() -> tuple[Any, Any]:
    make: Any = torch.cuda.Event
    return make(enable_timing=True), make(enable_timing=True)


def between_us(start: Any, end: Any) -> float:
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000


def event_sampler(run: Call, pace: Pace) -> Sampler:
    def sample(count: int, prepare: Call) -> Timing:
        pairs, late = [event_pair() for _ in range(count)], 0
        for start, end in pairs:
            prepare()
            start.record()
            result = run()
            # The GPU got past the first event while the host was still launching.
            late += start.query()
            end.record()
        return Timing(
            samples_us=[round(between_us(*pair), 3) for pair in pairs],
            last_result=result,
            notes=[LAUNCH_BOUND] if 2 * late >= count else [],
        )

    return sample
