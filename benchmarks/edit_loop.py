"""How long it takes from saving a kernel to its checked table, for five shapes.

python -m benchmarks.edit_loop OUT [OPTION...], where the options are `run`'s, such as --python.
It edits the Triton example. With --device cpu, it edits the torch one, and takes smaller shapes.
"""

import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.common import narrowbench, publish
from narrowbench.matrix.base.paths import ROOT
from narrowbench.reports.results.load import load_results

TARGET_S, EDITS = 15, 5
SHAPES = ["1x7168", "128x2048", "128x7168", "4096x2048", "4096x7168"]
CPU_SHAPES = ["1x1024", "16x1024", "64x1024", "128x1024", "256x1024"]
# The floor under a block's largest value. It is a constant of the code, so Triton compiles again.
_FLOOR = "1e-10"


def main(out: Path, options: list[str]) -> None:
    on_cpu = "--device cpu" in " ".join(options).replace("=", " ")
    with tempfile.TemporaryDirectory() as scratch:
        if on_cpu:
            kernel = edited = Path(shutil.copy(ROOT / "examples/my_kernel.py", scratch))
        else:
            kernel = shutil.copytree(ROOT / "examples/triton_kernel", Path(scratch, "kernel"))
            edited = kernel / "scaling.py"
        run = ["run", "torch", "--suite=fp8-quant", f"--kernel={kernel}", "--impl=mine/*", *options]
        run += [f"--shape={shape}" for shape in (CPU_SHAPES if on_cpu else SHAPES)]
        text = edited.read_text(encoding="utf-8")
        assert _FLOOR in text
        first_s, turns = narrowbench(*run, "--out", Path(scratch, "first")), []
        for turn in range(EDITS):
            # No earlier benchmark may have left this very kernel in the cache.
            floor = repr(float(_FLOOR) * random.uniform(0.5, 1))
            edited.write_text(text.replace(_FLOOR, floor), encoding="utf-8")
            folder = Path(scratch, str(turn))
            run_s = narrowbench(*run, "--out", folder)
            table_s = narrowbench("report", folder, "--impl=mine/*")
            results = load_results([folder])
            cells_s = sum(row.wall_s or 0 for row in results.measurements)
            turns.append({"run_s": run_s, "in_cells_s": cells_s, "table_s": table_s})
    own = [row for row in results.measurements if row.role == "contender"]
    medians = {name: round(statistics.median(x[name] for x in turns), 2) for name in turns[0]}
    figures = {
        "gpu": next(iter(results.runs.values())).gpu or "none: this is a CPU run",
        "runner": results.processes[0].runner,
        "cells_ok": sum(row.status == "ok" for row in own),
        "first_run_s": round(first_s, 2),
        "after_an_edit": medians,
        "each_run_s": [round(turn["run_s"], 2) for turn in turns],
        "target_s": TARGET_S,
    }
    publish(out, "edit-loop", figures)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
