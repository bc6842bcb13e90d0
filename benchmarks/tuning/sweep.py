"""One traced call of every tile, as a task in the engine's environment. It checks nothing."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

from triton.runtime.errors import OutOfResources

from narrowbench.harness import adapters
from narrowbench.harness.adapters.engine import load_engine
from narrowbench.harness.measuring.bench import open_bench
from narrowbench.harness.operations import OPERATIONS
from narrowbench.harness.records.tiles import Tile
from narrowbench.harness.timing import Call
from narrowbench.harness.timing.power import Rest
from narrowbench.harness.timing.spans import busy_us
from narrowbench.harness.timing.trace import trace_calls
from narrowbench.harness.worker.precompile.forks import compile_variants, missing_variants

_BATCH, _COMPILE_S = 16, 300


def times_of_tiles(
    vendor: str, address: str, cases: list[dict[str, Any]], tiles: list[dict[str, int]]
) -> Iterator[list[float | None]]:
    """For each case, each tile's µs. None is for one that does not fit the GPU."""
    engine, adapter = load_engine(vendor).tiles, adapters.load(address)
    assert engine is not None
    bench, rest = open_bench("cuda"), Rest()
    fitting: list[int] = []
    for case in cases:
        layer = adapter.prepare(OPERATIONS["moe"].build(case, bench.device).inputs)
        runs = [engine.forcing(layer, Tile(**tile)).run for tile in tiles]
        if not fitting:
            kernel, cpus = engine.kernel(), len(os.sched_getaffinity(0))
            variants = [item for run in runs for item in missing_variants(kernel, run)]
            compile_variants(kernel, variants, cpus, _COMPILE_S, lambda: None)
            fitting = [place for place, run in enumerate(runs) if _fits(run)]
        times: dict[int, float] = {}
        places = iter(fitting)
        while batch := list(itertools.islice(places, _BATCH)):
            calls = trace_calls([(bench.make_cold, runs[place]) for place in batch])
            times.update(zip(batch, map(busy_us, calls), strict=True))
            rest(sum(times[place] for place in batch) / 1e6)
        yield [times.get(place) for place in range(len(tiles))]


def _fits(run: Call) -> bool:
    try:
        run()
    except OutOfResources:
        return False
    return True
