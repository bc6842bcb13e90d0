"""python -m benchmarks.tuning OUT PYTHON [ENV [MODEL [TP [FORMAT]]]], where PYTHON has the engine.

Both timed sides start from cold JIT caches. A sample of the grid stands for the vendor's time.
Finding the grid's best tile is not timed, so it has the usual cache. A stage that OUT already has
is not repeated.
"""

import itertools
import json
import math
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.common import narrowbench, own_caches, publish, stage_with, timed
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.tile_jobs import TileTrial
from narrowbench.harness.records.tiles import Tile
from narrowbench.matrix.commands.tune import open_setup
from narrowbench.matrix.commands.tune.evaluator import TileEvaluator, tokens_of
from narrowbench.matrix.commands.tune.grid import AXES
from narrowbench.matrix.commands.tune.layers import TuningPlan, plan_tuning
from narrowbench.matrix.commands.tune.workers import TileWorkers
from narrowbench.matrix.execution.gpus import choose_gpu
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.execution.tasks import run_task
from narrowbench.matrix.planning.selection import Selection
from narrowbench.matrix.runners.local import ExistingRunner

TOKENS = [16, 256, 4096]
_STRATA, _SHORTLIST, _SAMPLES, _LEADERS, _ROUNDS = 20, 64, 5, 4, 3


def main(
    out: Path,
    python: str,
    env: str = "vllm",
    model: str = "Qwen3-30B-A3B-FP8",
    tp: str = "1",
    form: str = "fp8-block",
) -> None:
    selection = Selection(ms=TOKENS, tp_sizes=[int(tp)], settings=[f"format={form}"])
    plan = plan_tuning(model, env, selection)
    vendor, stored = plan.spec.envs[0].vendor, out / "tuning.json"
    tiles = vendors_grid(vendor, form)
    figures: dict[str, Any] = json.loads(stored.read_text()) if stored.exists() else {}
    if "ours_s" not in figures:
        # Neither side should pay for reading the engine's Python files the first time.
        timed([python, "-c", f"import {vendor}"])
        options = ["--tp-sizes", tp, f"--set=format={form}", "--m", *TOKENS, "--python", python]
        with _cold_caches():
            ours_s = narrowbench("tune", model, env, *options, "--out", out / "ours")
        figures |= {"model": plan.model, "tp": int(tp), "format": form, "ours_s": round(ours_s, 1)}
        publish(out, "tuning", figures)
    record = json.loads((out / "ours/tuning.json").read_text())
    figures |= {"gpu": record["gpu"]["name"], "env": record["env"]}
    figures |= {"cpus": len(os.sched_getaffinity(0)), "files_loaded": record["files"]}
    if "counts" not in figures:
        ours = [Tile(**c["best"]) if c["written_for"] else None for c in record["counts"]]
        figures |= against_whole_grid(plan, python, ours, tiles)
        publish(out, "tuning", figures)
    with _cold_caches():
        figures |= _vendors_time(plan, python, shared_code(vendor, form, tiles))
    speedup = round(figures["vendor_s"] / figures["ours_s"], 1)
    publish(out, "tuning", figures | {"speedup": speedup})


def vendors_grid(vendor: str, form: str) -> list[Tile]:
    tiles = [Tile(*values) for values in itertools.product(*AXES.values())]
    if form != "fp8-block":
        return tiles
    return [t for t in tiles if (min(t.n, t.k) >= 128 if vendor == "vllm" else t.k <= 128)]


def shared_code(vendor: str, form: str, tiles: list[Tile]) -> list[list[Tile]]:
    """Groups that compile once. vLLM cuts a tile that is deeper than the scales' block."""
    if (vendor, form) != ("vllm", "fp8-block"):
        return [[tile] for tile in tiles]
    shapes = dict.fromkeys(replace(tile, k=0) for tile in tiles)
    return [[tile for tile in tiles if replace(tile, k=0) == shape] for shape in shapes]


def stratified(groups: list[list[Tile]]) -> list[Tile]:
    """Compiling takes from half a second to 15, by the sums that each thread holds."""
    ordered = sorted(groups, key=lambda own: (own[0].m * own[0].n / own[0].warps, own[0]))
    size, draw = len(ordered) // _STRATA, random.Random(0).choice
    return [tile for n in range(_STRATA) for tile in draw(ordered[n * size : (n + 1) * size])]


def against_whole_grid(
    plan: TuningPlan, python: str, ours: list[Tile | None], tiles: list[Tile]
) -> dict[str, Any]:
    """Every tile is timed once, and the best again. The leaders then meet ours and the default."""
    cells, swept = _cells(plan), _task(plan, python, "sweep:times_of_tiles", tiles)
    with (
        open_setup(plan, ExecutionOptions(pythons=[python]), lambda log: None) as site,
        closing(TileWorkers(site, 1 + _ROUNDS)) as pool,
    ):
        evaluator = TileEvaluator(pool)
        leaders = [
            _leaders(evaluator, cell, dict(zip(tiles, times, strict=True)))
            for cell, times in zip(cells, swept, strict=True)
        ]
        rivals: list[dict[Tile | None, list[float]]] = [
            {tile: [] for tile in (None, own, *best)}
            for own, best in zip(ours, leaders, strict=True)
        ]
        for _ in range(_ROUNDS):
            pool.renew()
            for cell, times in zip(cells, rivals, strict=True):
                for tile, rounds in times.items():
                    outcome = evaluator.attempt(TileTrial(cell, tile), "time")
                    rounds.append(median(outcome.samples_us) if outcome else math.inf)
    return {
        "tiles_in_grid": len(tiles),
        "tiles_that_fit": sum(time_us is not None for time_us in swept[0]),
        "rejected_in_shortlist": [f"{x.tile}: {x.reason}" for x in evaluator.rejected.values()],
        "counts": list(map(_count, cells, ours, leaders, rivals)),
    }


def _leaders(evaluator: TileEvaluator, cell: Cell, swept: dict[Tile, float | None]) -> list[Tile]:
    shortlist = sorted(swept, key=lambda tile: swept[tile] or math.inf)[:_SHORTLIST]
    outcomes = {
        tile: evaluator.attempt(TileTrial(cell, tile), "screen", _SAMPLES) for tile in shortlist
    }
    times = {tile: median(outcome.samples_us) for tile, outcome in outcomes.items() if outcome}
    return sorted(times, key=times.__getitem__)[:_LEADERS]


def _count(
    cell: Cell, ours: Tile | None, leaders: list[Tile], times: dict[Tile | None, list[float]]
) -> dict[str, Any]:
    us = {tile: round(median(rounds), 2) for tile, rounds in times.items()}
    winner = min(leaders, key=us.__getitem__)
    return {
        "experts": cell.case["experts"],
        "tokens": tokens_of(cell),
        "ours": str(ours or "the default"),
        "grids_best": str(winner),
        "us": {"default": us[None], "ours": us[ours], "grids_best": us[winner]},
        "default_behind": round(us[None] / us[winner] - 1, 4),
        "ours_behind": round(us[ours] / us[winner] - 1, 4),
    }


def _vendors_time(plan: TuningPlan, python: str, groups: list[list[Tile]]) -> dict[str, Any]:
    sample, start = stratified(groups), time.perf_counter()
    sample_s = sum(_task(plan, python, "vendor_tuner:seconds_of_tiles", sample))
    start_s = time.perf_counter() - start - sample_s
    return {
        "vendor_sample": {"tiles": len(sample), "s": round(sample_s, 1)},
        "vendor_s": round(start_s + sample_s * len(groups) / _STRATA, 1),
    }


def _task(plan: TuningPlan, python: str, function: str, tiles: list[Tile]) -> list[Any]:
    """`function` is in a module beside this one, and gives a record for each cell."""
    arguments = {
        "vendor": plan.engine.vendor,
        "address": plan.adapter,
        "cases": [cell.case for cell in _cells(plan)],
        "tiles": list(map(asdict, tiles)),
    }
    with stage_with(Path(__file__).with_name(f"{function.partition(':')[0]}.py")) as stage:
        runner = ExistingRunner(Path(python))
        return run_task(runner, stage, function, arguments, gpu=choose_gpu()).records


def _cells(plan: TuningPlan) -> list[Cell]:
    return [cell for target in plan.targets for cell in target.cells]


@contextmanager
def _cold_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as cache, own_caches(Path(cache)):
        yield


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
