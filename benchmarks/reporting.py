"""The cost of a report on 10,000 and on 100,000 measurements, and of two quick commands.

python -m benchmarks.reporting OUT. It needs no GPU: the results are a published run's rows, copied
onto made-up shapes, and are deleted afterwards.
"""

import itertools
import json
import lzma
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import publish
from narrowbench.matrix.base.paths import ROOT
from narrowbench.reports.results.files import matching

_SOURCE = ROOT / "reports/published/h100/fp8"
_PLANNED = ["env", "suite", "op", "case", "impl", "role", "round"]
_FIGURES = ["host_us", "kernel_error", "worst_row_error", "worst_element_error", "format_error"]
_FIGURES += ["calc_diff"]
_encode = json.JSONEncoder(separators=(",", ":")).encode


def main(out: Path) -> None:
    # An installed package has its bytecode, which the first of each command's runs now writes.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    figures: dict[str, Any] = {}
    for count, rounds in ((10_000, 1), (100_000, 1), (100_000, 4)):
        with tempfile.TemporaryDirectory() as scratch:
            _write_results(Path(scratch), count, rounds)
            formats = ["--format=csv", "--format=md", f"--out={scratch}"]
            figures[f"{count} measurements, {rounds} to a cell"] = _cost(
                3, "report", scratch, *formats
            )
    for command in ("--help", "list"):
        figures[command] = {"cpu_seconds": _cost(9, command)["cpu_seconds"]}
    publish(out, "reporting", figures)


def _write_results(folder: Path, count: int, rounds: int) -> None:
    stored = [
        json.loads(line)
        for f in matching(_SOURCE, "*.jsonl")
        for line in lzma.decompress(f.read_bytes()).splitlines()
    ]
    (run,) = (record for record in stored if record["kind"] == "run")
    first = [record for record in stored if record.get("round") == 1]
    # The FP8 GEMMs have the longest rows, and few that are unsupported.
    rows = [record for record in first if record["suite"] == "fp8-gemm"]
    ceilings = [record for record in first if record["role"] == "ceiling"]
    copies = (
        _copied(row, copy, turn + 1)
        for copy in itertools.count()
        for turn in range(rounds)
        for row in rows
    )
    plan = []
    with (folder / "rows.jsonl").open("w") as file:
        file.writelines(_encode(item) + "\n" for item in stored if item["kind"] == "process")
        for row in itertools.islice(itertools.chain(ceilings, copies), count):
            file.write(_encode(row) + "\n")
            plan.append({name: row[name] for name in _PLANNED})
    (folder / "run.jsonl").write_text(_encode(run | {"plan": plan}) + "\n")


def _copied(row: dict[str, Any], copy: int, round_: int) -> dict[str, Any]:
    """With figures of its own, since repeated ones are quicker to write."""
    factor = 1 + copy / 1000
    return row | {
        "round": round_,
        "case": row["case"] | {"m": row["case"]["m"] + 5000 * copy},
        "samples_us": [round(sample * factor, 3) for sample in row["samples_us"]],
        **{name: row[name] * factor for name in _FIGURES if row[name]},
    }


def _cost(repeats: int, *arguments: str) -> dict[str, float]:
    """The median wall and CPU times of the whole command, and its peak memory."""
    seconds, cpu_seconds, peak_kib = [], [], 0
    for _ in range(repeats):
        start = time.perf_counter()
        command = [sys.executable, str(ROOT / "narrowbench"), *arguments]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"narrowbench {' '.join(arguments)} failed")
        seconds.append(time.perf_counter() - start)
        cpu_seconds.append(usage.ru_utime + usage.ru_stime)
        peak_kib = max(peak_kib, usage.ru_maxrss)
    return {
        "seconds": round(statistics.median(seconds), 2),
        "cpu_seconds": round(statistics.median(cpu_seconds), 2),
        "peak_mib": peak_kib >> 10,
    }


if __name__ == "__main__":
    main(Path(sys.argv[1]))
