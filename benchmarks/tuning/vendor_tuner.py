"""The vendors' procedure, as a task in the engine's environment.

Their scripts are in no wheel, so this does the same steps on the engine's own layer. For each
token count and tile, it draws new weights, compiles on one core, captures ten calls in a CUDA
graph, and replays that five times to warm up and ten times to measure. It checks nothing.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from narrowbench.harness import adapters
from narrowbench.harness.adapters.engine import load_engine
from narrowbench.harness.operations import OPERATIONS
from narrowbench.harness.records.tiles import Tile

_CALLS_IN_GRAPH, _REPLAYS = 10, 15


def seconds_of_tiles(
    vendor: str, address: str, cases: list[dict[str, Any]], tiles: list[dict[str, int]]
) -> Iterator[float]:
    """For each case, what the tiles take in all. Starting up is not in it."""
    engine, adapter = load_engine(vendor).tiles, adapters.load(address)
    assert engine is not None
    for case in cases:
        inputs = OPERATIONS["moe"].build(case, torch.device("cuda")).inputs
        layer = adapter.prepare(inputs)
        _replay(layer.run)
        start = time.perf_counter()
        for tile in tiles:
            for weights in (inputs.experts.w13.data, inputs.experts.w2.data):
                torch.randn(weights.shape, dtype=torch.float16, device="cuda").to(weights.dtype)
            with contextlib.suppress(Exception):  # A tile that does not fit is passed over.
                _replay(engine.forcing(layer, Tile(**tile)).run)
        torch.cuda.synchronize()
        yield time.perf_counter() - start


def _replay(run: Callable[[], Any]) -> None:
    run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_CALLS_IN_GRAPH):
            run()
    for _ in range(_REPLAYS):
        graph.replay()
        torch.cuda.synchronize()
