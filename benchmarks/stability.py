"""How well runs repeat, and whether `compare` passes unchanged code and catches a slowdown.

python -m benchmarks.stability OUT PYTHON, where PYTHON has the torch environment's packages.
Finished runs that are already in OUT are used again.
"""

import itertools
import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import narrowbench, publish
from narrowbench.harness.records.results import FAILURES
from narrowbench.matrix.base.paths import ROOT
from narrowbench.reports.compare import Comparison, as_gate, compare
from narrowbench.reports.compare.sides import Side, open_side
from narrowbench.reports.compare.verdicts import Judged, Verdict, judge_pairs

RUNS, THRESHOLD, SLOWDOWN, SHORTEST_US = 5, 0.03, 0.05, 10
_SUITES = ["fp8-gemm", "fp8-quant", "nvfp4-gemm", "nvfp4-quant"]
_IMPLS = ["torch/cublas", "torch/bf16", "narrowbench/triton"]
CELLS = [*(f"--suite={name}" for name in _SUITES), *(f"--impl={name}" for name in _IMPLS)]
CELLS += ["--set=dtype=bf16", "--rounds=3"]


def main(out: Path, python: str) -> None:
    runs = [out / f"run-{number + 1}" for number in range(RUNS)]
    out.mkdir(parents=True, exist_ok=True)

    def run(folder: Path, fraction: float | None) -> None:
        if folder.exists():
            return
        chosen = python
        if fraction is not None:
            chosen = str(_delaying_python(folder.with_suffix(".sh"), python, runs[0], fraction))
        narrowbench("run", "torch", *CELLS, "--python", chosen, "--out", folder)

    # Commands take turns on the GPU, so one measures while the other writes its report.
    with ThreadPoolExecutor(2) as pool:
        fractions = [None] * RUNS + [0, SLOWDOWN]
        list(pool.map(run, [*runs, out / "plain", out / "slowed"], fractions))
    sides = [_finished(folder) for folder in runs]
    slowdown = _slowdown(
        _finished(out / "plain"), _finished(out / "slowed"), compare(sides[0], sides[1], THRESHOLD)
    )
    publish(out, "stability", {"gpu": sides[0].run.gpu, **_unchanged(sides), "slowdown": slowdown})


def _finished(folder: Path) -> Side:
    side = open_side(str(folder))
    if any(row.status in FAILURES for row in side.results.measurements):
        raise SystemExit(f"{folder} was interrupted or has failures; delete it and run again")
    return side


def _delaying_python(path: Path, python: str, run: Path, fraction: float) -> Path:
    """Both sides end each call with a kernel that spins. Only its length differs."""
    side = _finished(run)
    times = {
        f"{row['op']} {row['impl']} {row['case']}": row["time_us"]
        for _, row in side.rows[side.rows["role"] != "ceiling"].dropna(subset="time_us").iterrows()
    }
    plan = path.with_suffix(".json")
    plan.write_text(json.dumps({"fraction": fraction, "times_us": times}))
    command = shlex.join([python, str(ROOT / "benchmarks/delay.py"), str(plan.absolute())])
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)
    return path


def _unchanged(sides: list[Side]) -> dict[str, Any]:
    comparisons = [compare(old, new, THRESHOLD) for old, new in itertools.permutations(sides, 2)]
    spreads = [
        np.percentile([max(c.ratio, 1 / c.ratio) - 1 for c in item.cells if c.ratio], [50, 95, 100])
        for item in comparisons
    ]
    names = ("median", "95th_percentile", "largest")
    return {
        "cells": sum(cell.ratio is not None for cell in comparisons[0].cells),
        "difference_percent": {
            which: dict(zip(names, (100 * pick(spreads, axis=0)).round(2).tolist(), strict=True))
            for which, pick in (("typical_pair", np.median), ("worst_pair", np.max))
        },
        "unchanged": {
            "ordered_pairs": len(comparisons),
            "passed": sum(as_gate(item).status == 0 for item in comparisons),
            "verdicts": {
                verdict.value: count
                for verdict in Verdict
                if (count := sum(item.count(verdict) for item in comparisons))
            },
        },
    }


def _slowdown(plain: Side, slowed: Side, unchanged: Comparison) -> dict[str, Any]:
    comparison = compare(plain, slowed, THRESHOLD)
    cells = [cell for cell in comparison.cells if cell.ratio and cell.old["time_us"] >= SHORTEST_US]
    return {
        "exit_status": as_gate(comparison).status,
        "cells": len(cells),
        "caught": sum(cell.verdict is Verdict.SLOWER for cell in cells),
        # With every cell slowed, each has the others' support.
        "caught_if_the_only_one": sum(_is_caught_alone(cell, unchanged) for cell in cells),
        "median_ratio": round(float(np.median([cell.ratio or 0 for cell in cells])), 4),
    }


def _is_caught_alone(cell: Judged, unchanged: Comparison) -> bool:
    """Judge it again, in place of its twin in a comparison where nothing else changed."""
    names = ["op", "impl", "case"]
    others = [c for c in unchanged.cells if any(c.old[name] != cell.old[name] for name in names)]
    judged = judge_pairs([(item.old, item.new) for item in [cell, *others]], THRESHOLD)
    return any(item.new is cell.new and item.verdict is Verdict.SLOWER for item in judged)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
