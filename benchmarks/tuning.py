"""How near `tune` comes to the best tile of the vendor's grid, and how much sooner.

python -m benchmarks.tuning OUT PYTHON [ENV [MODEL [TP]]], where PYTHON has the engine.
Both sides start from cold JIT caches. A sample of the grid stands for the vendor's time.
"""

import itertools
import json
import math
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from benchmarks.common import narrowbench, publish, timed
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.tile_jobs import Trial
from narrowbench.harness.records.tiles import Tile
from narrowbench.matrix.base import source
from narrowbench.matrix.base.paths import ROOT
from narrowbench.matrix.base.workspace import workspace
from narrowbench.matrix.commands.tune import open_site
from narrowbench.matrix.commands.tune.grid import AXES
from narrowbench.matrix.commands.tune.layers import Plan, plan_tuning
from narrowbench.matrix.commands.tune.referee import Referee, tokens_of
from narrowbench.matrix.execution.gpus import choose_gpu
from narrowbench.matrix.execution.tasks import run_task
from narrowbench.matrix.execution.tile_workers import open_workers
from narrowbench.matrix.execution.where import Where
from narrowbench.matrix.planning.selection import Selection
from narrowbench.matrix.runners.local import ExistingRunner

TOKENS = [16, 256, 4096]
_SAMPLED_FAMILIES, _SAMPLES, _LEADERS, _ROUNDS = 10, 5, 5, 3
_TIMEOUT_S = 30  # A tile that takes longer to compile spills its sums, and is not the best.


def main(
    out: Path, python: str, env: str = "vllm", model: str = "Qwen3-30B-A3B-FP8", tp: str = "1"
) -> None:
    plan = plan_tuning(model, env, Selection(ms=TOKENS, tp_sizes=[int(tp)]))
    cells = [cell for target in plan.targets for cell in target.cells]
    vendor = plan.order.envs[0].vendor
    tiles = vendors_grid(vendor, str(cells[0].case["format"]))
    # Neither side should pay for reading the engine's Python files the first time.
    timed([python, "-c", f"import {vendor}"])
    with tempfile.TemporaryDirectory() as scratch:
        with mock.patch.dict(os.environ, NARROWBENCH_CACHE=f"{scratch}/ours"):
            options = ["--tp-sizes", tp, "--m", *TOKENS, "--python", python, "--out", out / "ours"]
            ours_s = narrowbench("tune", model, env, *options)
            record = json.loads((out / "ours/tuning.json").read_text())
            ours = [Tile(**c["best"]) if c["written_for"] else None for c in record["counts"]]
            figures = {"gpu": record["gpu"]["name"], "env": record["env"], "model": plan.model}
            figures |= {"tp": int(tp), "cpus": len(os.sched_getaffinity(0))}
            figures |= against_whole_grid(plan, python, list(zip(cells, ours, strict=True)), tiles)
        figures["ours_s"] = round(ours_s, 1)
        publish(out, "tuning", figures)  # Kept, should the rest fail.
        with mock.patch.dict(os.environ, NARROWBENCH_CACHE=f"{scratch}/theirs"):
            figures |= _vendors_time(plan, python, cells, tiles)
    publish(out, "tuning", figures | {"speedup": round(figures["vendor_s"] / ours_s, 1)})


def vendors_grid(vendor: str, form: str) -> list[Tile]:
    tiles = [Tile(*values) for values in itertools.product(*AXES.values())]
    if form != "fp8-block":
        return tiles
    return [t for t in tiles if (min(t.n, t.k) >= 128 if vendor == "vllm" else t.k <= 128)]


def against_whole_grid(
    plan: Plan, python: str, ours: list[tuple[Cell, Tile | None]], tiles: list[Tile]
) -> dict[str, Any]:
    """Every tile is screened. The leaders then meet ours and the default, in fresh processes."""
    where = Where(pythons=[python], timeout_s=_TIMEOUT_S)
    with open_site(plan, where, lambda log: None) as site, open_workers(site, 1 + _ROUNDS) as pool:
        referee = Referee(pool)
        referee.compile(Trial(cell, tile) for cell, _ in ours for tile in tiles)
        leaders = [_leaders(referee, cell, tiles) for cell, _ in ours]
        times: list[dict[Tile | None, list[float]]] = [
            {tile: [] for tile in (None, own, *best)}
            for (_, own), best in zip(ours, leaders, strict=True)
        ]
        for _ in range(_ROUNDS):
            pool.renew()
            for (cell, _), rivals in zip(ours, times, strict=True):
                for tile, rounds in rivals.items():
                    outcome = referee.attempt(Trial(cell, tile), "time")
                    rounds.append(median(outcome.samples_us) if outcome else math.inf)
    counts = []
    for (cell, own), best, rivals in zip(ours, leaders, times, strict=True):
        us = {tile: median(rounds) for tile, rounds in rivals.items()}
        winner = min(best, key=us.__getitem__)
        counts.append(
            {
                "experts": cell.case["experts"],
                "tokens": tokens_of(cell),
                "ours": str(own or "the default"),
                "grids_best": str(winner),
                "us": {"default": us[None], "ours": us[own], "grids_best": us[winner]},
                "default_behind": round(us[None] / us[winner] - 1, 4),
                "ours_behind": round(us[own] / us[winner] - 1, 4),
            }
        )
    rejected = Counter(item.status for item in referee.rejected.values())
    return {"tiles_in_grid": len(tiles), "rejected_in_grid": dict(rejected), "counts": counts}


def _leaders(referee: Referee, cell: Cell, tiles: list[Tile]) -> list[Tile]:
    outcomes = {tile: referee.attempt(Trial(cell, tile), "screen", _SAMPLES) for tile in tiles}
    times = {tile: median(outcome.samples_us) for tile, outcome in outcomes.items() if outcome}
    return sorted(times, key=times.__getitem__)[:_LEADERS]


def _vendors_time(plan: Plan, python: str, cells: list[Cell], tiles: list[Tile]) -> dict[str, Any]:
    # Tiles that differ only in depth may share their code, so they are sampled together.
    families = sorted({replace(tile, k=0) for tile in tiles})
    drawn = random.Random(0).sample(families, _SAMPLED_FAMILIES)
    sample = [tile for tile in tiles if replace(tile, k=0) in drawn]
    arguments = {
        "address": plan.engine.address,
        "cases": [cell.case for cell in cells],
        "tiles": list(map(asdict, sample)),
    }
    with workspace() as stage:
        source.stage_harness(stage)
        shutil.copy(ROOT / "benchmarks/vendor_tuner.py", stage / "narrowbench")
        runner, function = ExistingRunner(Path(python)), "vendor_tuner:seconds_of_tiles"
        start = time.perf_counter()
        sample_s = sum(run_task(runner, stage, function, arguments, gpu=choose_gpu()).records)
        start_s = time.perf_counter() - start - sample_s
    return {
        "vendor_sample": {"tiles": len(sample), "s": round(sample_s, 1)},
        "vendor_s": round(start_s + sample_s * len(tiles) / len(sample), 1),
    }


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
