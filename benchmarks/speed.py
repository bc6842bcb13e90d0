"""How long vLLM's 45 FP8 cells take here, in the upstream loop, and in nvbench.

python -m benchmarks.speed OUT PYTHON [--warm], where PYTHON has vLLM, and for nvbench cuda-bench.
With --warm, both sides use the JIT caches of earlier runs, which takes half as long.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import narrowbench, publish, timed
from narrowbench.matrix.base import source
from narrowbench.matrix.base.paths import ROOT
from narrowbench.matrix.execution.gpus import choose_gpu
from narrowbench.matrix.runners.local import ExistingRunner
from narrowbench.reports.results.load import load_results

IMPLS = ["vllm/deepgemm", "vllm/triton", "vllm/cutlass"]


def main(out: Path, python: str, *, warm: bool) -> None:
    run = ["run", "vllm", "--suite=fp8-gemm", *(f"--impl={impl}" for impl in IMPLS)]
    run += ["--python", python, "--out", str(out / "ours")]
    with tempfile.TemporaryDirectory() as scratch:
        source.stage_harness(stage := Path(scratch, "stage"))
        if warm:
            cache = ExistingRunner(Path(python)).install(stage, print).jit_cache(choose_gpu())
            narrowbench(*run)
            cold_s = None
        else:
            # Neither side should pay for reading and compiling vLLM's Python files the first time.
            timed([python, "-c", "import vllm.model_executor.layers.quantization.utils.fp8_utils"])
            cache = Path(scratch, "theirs")
            cold_s = narrowbench(*run, NARROWBENCH_CACHE=f"{scratch}/ours")
        script, answer = ROOT / "benchmarks/vendor_timers.py", out / "vendor-timers.json"
        timed([python, script, stage, out / "ours/run.jsonl", cache, answer])
    publish(out, "speed", figures(out / "ours", cold_s, json.loads(answer.read_text())))


def figures(results: Path, cold_s: float | None, theirs: dict[str, Any]) -> dict[str, Any]:
    loaded = load_results([results])
    rows = [row for row in loaded.measurements if row.role == "contender"]
    ours = {f"{row.impl} {row.parts.shape}": row.wall_s or 0 for row in rows}
    cells_s, serial_s = sum(ours.values()), theirs["ready_s"] + theirs["loop_s"]
    nvbench = theirs.get("nvbench_s", {})
    both = [(ours[cell], seconds) for cell, seconds in nvbench.items()]
    means = [statistics.mean(side) for side in zip(*both, strict=True)]
    return {
        "gpu": next(iter(loaded.runs.values())).gpu,
        "cells_ok": sum(row.status == "ok" for row in rows),
        "check_and_time": _ratio(cells_s, theirs["loop_s"]),
        "from_cold_caches": _ratio(cold_s, serial_s) if cold_s else None,
        "one_cell_against_nvbench": _ratio(*means) if means else None,
        "nvbench_cells": {cell: _ratio(ours[cell], seconds) for cell, seconds in nvbench.items()},
    }


def _ratio(ours_s: float, theirs_s: float) -> dict[str, float]:
    times = {"ours_s": ours_s, "theirs_s": theirs_s, "speedup": theirs_s / ours_s}
    return {name: round(value, 3) for name, value in times.items()}


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], warm="--warm" in sys.argv[3:])
