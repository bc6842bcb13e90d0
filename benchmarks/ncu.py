"""The trace timer against Nsight Compute, on ten cells from 2 µs to 1 ms, and on known lengths.

python -m benchmarks.ncu OUT PYTHON, where PYTHON has the torch environment's packages.
"""

import csv
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.common import publish
from narrowbench.harness.records.results import METHODS
from narrowbench.matrix.base.paths import ROOT
from narrowbench.matrix.catalog.inputs.shape_text import parse_shape
from narrowbench.matrix.commands.profile import NCU_OPTIONS, capture, find_ncu
from narrowbench.matrix.execution.execute import execute
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.planning.run_spec import make_run_spec
from narrowbench.matrix.planning.selection import Selection
from narrowbench.matrix.runners.choice import find_python
from narrowbench.reports.results.load import load_results

_CASTS = ["128x2048", "1024x2048", "4096x2048", "4096x7168", "4096x16384"]
_GEMMS = ["64x7168x2048", "128x7168x16384", "4096x7168x2048", "4096x24576x1536", "5120x7168x16384"]
_SELECTION = Selection(
    suites=["fp8-quant", "fp8-gemm"],
    impls=["narrowbench/triton", "torch/cublas"],
    shapes=list(map(parse_shape, _CASTS + _GEMMS)),
)
_METRIC = "gpu__time_duration.sum"
# Nsight Compute empties every cache itself by default. Without that, it sees our own cold L2.
_CACHE_CONTROLS = {"ncu_us": "all", "ncu_with_our_flush_us": "none"}


def main(out: Path, python: str) -> None:
    order = make_run_spec(["torch"], _SELECTION, METHODS["cuda"], 1, lift_gates=False)
    results = load_results(
        [execute(order, ExecutionOptions(out=out / "trace", pythons=[python])).folder]
    )
    rows = [row for row in results.measurements if row.role == "contender"]
    cells = [cell for cell in order.plan if cell.role == "contender"]
    table = [
        {
            "cell": f"{row.impl} {row.parts.shape}",
            "trace_us": round(statistics.median(row.samples_us), 3),
        }
        for row in rows
    ]
    # Nsight Compute does not see fills and copies.
    counts = [sum(not item.name.startswith("Mem") for item in row.kernels) for row in rows]
    for name, control in _CACHE_CONTROLS.items():
        report, options = out / f"{control}.ncu-rep", ["--cache-control", control]
        capture(
            order,
            cells,
            ExecutionOptions(pythons=[python]),
            report,
            [*options, "--metrics", _METRIC],
        )
        for line, time_us in zip(table, _times_us(report, counts), strict=True):
            line[name] = time_us
    gpu, known = next(iter(results.runs.values())).gpu, _known_lengths(out, python)
    publish(out, "ncu", {"gpu": gpu, "cells": table, "known_lengths": known})


def _known_lengths(out: Path, python: str) -> list[dict[str, float]]:
    """Against the truth, each tool's fixed cost can be told from a difference in rate."""
    script = [find_python(python), "-m", "benchmarks.known_lengths"]
    report = out.absolute() / "known.ncu-rep"
    table: list[dict[str, float]] = json.loads(_output(script))
    _output([find_ncu(), *NCU_OPTIONS, "--metrics", _METRIC, "--export", report, *script, "--ncu"])
    times_us = _times_us(report, [1] * len(table))
    return [line | {"ncu_us": time_us} for line, time_us in zip(table, times_us, strict=True)]


def _output(command: list[Any]) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True)


def _times_us(report: Path, counts: list[int]) -> list[float]:
    """The report must hold the kernels of the measured calls, and no others."""
    text = _output([find_ncu(), "--import", report.absolute(), "--csv", "--print-units", "base"])
    report.with_suffix(".csv").write_text(text, encoding="utf-8")
    durations = [
        float(line["Metric Value"].replace(",", "")) / 1000
        for line in csv.DictReader(text.splitlines())
        if line["Metric Name"] == _METRIC
    ]
    if len(durations) != sum(counts):
        raise SystemExit(f"{report} holds {len(durations)} kernels, not {sum(counts)}")
    each = iter(durations)
    return [round(sum(next(each) for _ in range(count)), 3) for count in counts]


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
