"""Calls replayed from a CUDA graph, which costs the host nothing and keeps the cache warm."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from narrowbench.harness.base.poison import poison_outputs
from narrowbench.harness.records.cells import UnsupportedError
from narrowbench.harness.timing import Call, Sampler, Timing
from narrowbench.harness.timing.events import between_us, event_pair
from narrowbench.harness.timing.host import Pace

_REPLAY_S = 0.001


@dataclass(frozen=True)
class Replay:
    run: Call
    calls: int
    result: Any  # Of the last call in the graph.


def capture(run: Call, pace: Pace | None = None) -> Replay:
    """Capture one call, or with a pace as many as fill a replay."""
    graph, calls = torch.cuda.CUDAGraph(), math.ceil(_REPLAY_S / pace.call_s) if pace else 1
    try:
        with torch.cuda.graph(graph):
            for _ in range(calls):
                result = run()
    except RuntimeError as error:
        cause = str(error.__context__ or error).splitlines()[0]
        raise UnsupportedError(f"cannot be captured in a CUDA graph: {cause}") from error
    # A kernel that escaped the capture has already run, and must not pass for the replay's work.
    torch.cuda.synchronize()
    poison_outputs(result)
    return Replay(graph.replay, calls, result)


def graph_sampler(run: Call, pace: Pace) -> Sampler:
    replay = capture(run, pace)
    replay.run()  # The first replay uploads the graph.

    def sample(count: int, prepare: Call) -> Timing:
        pairs = [event_pair() for _ in range(count)]
        for start, end in pairs:
            prepare()
            start.record()
            replay.run()
            end.record()
        samples = [round(between_us(*pair) / replay.calls, 3) for pair in pairs]
        return Timing(samples_us=samples, last_result=replay.result)

    return sample
