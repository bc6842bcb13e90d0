"""What the check costs now, against an earlier checkout, for vLLM's 45 FP8 cells.

python -m benchmarks.check_cost OUT PYTHON EARLIER [TURNS], where PYTHON has vLLM, and EARLIER is
the earlier checkout's program. The two take turns, and share the JIT caches, which must be warm.
"""

import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.common import publish, timed
from benchmarks.speed import IMPLS
from narrowbench.matrix.base.paths import ROOT
from narrowbench.reports.results.load import load_results

_WEIGHTS = ("24576x1536", "32768x512", "7168x16384", "4096x7168", "7168x2048")
_SHAPES = [f"{m}x{weight}" for m in (64, 128, 4096) for weight in _WEIGHTS]


def main(out: Path, python: str, earlier: Path, turns: int) -> None:
    sides = {"earlier": earlier, "now": ROOT / "narrowbench"}
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in sides}
    for turn in range(turns):
        for side, program in sides.items():
            runs[side].append(_run(program, python, out / f"{side}-{turn}"))
    ratios = {
        name: round(_median(runs["now"], name) / _median(runs["earlier"], name), 3)
        for name in ("cells_s", "command_s")
    }
    publish(out, "check-cost", {"ratios": ratios, **runs})


def _run(program: Path, python: str, folder: Path) -> dict[str, Any]:
    # With one job, nothing is compiled ahead, so neither side pays for starting helpers.
    options = ["--suite=fp8-gemm", "--jobs=1", *(f"--impl={impl}" for impl in IMPLS)]
    options += [f"--shape={shape}" for shape in _SHAPES]
    where = ["--python", python, "--out", folder]
    # A cell that fails a probe has been timed first, so it still costs as much.
    command_s = timed(
        [sys.executable, program, "run", "vllm-0.26.0", *options, *where], may_fail=True
    )
    results = load_results([folder])
    rows = [row for row in results.measurements if row.role == "contender"]
    (run,) = results.runs.values()
    return {
        "gpu": run.gpu,
        "cells": len(rows),
        "cells_ok": sum(row.status == "ok" for row in rows),
        "cells_s": round(sum(row.wall_s or 0 for row in rows), 3),
        "command_s": round(command_s, 3),
    }


def _median(runs: list[dict[str, Any]], name: str) -> float:
    return float(statistics.median(run[name] for run in runs))


if __name__ == "__main__":
    turns = int(sys.argv[4]) if sys.argv[4:] else 3
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), turns)
