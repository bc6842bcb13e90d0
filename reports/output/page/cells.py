"""The data behind the table of every cell."""

from typing import Any

from narrowbench.reports.analysis.collate import Row, as_ranked, records
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.analysis.sections import SETTING
from narrowbench.reports.plots.styles import YARDSTICK, style_of
from narrowbench.reports.tables.traces import resources

_KEY = ["run", "env", "suite", "op", "case", "impl"]
_SHOWN = [
    "op",
    "shape",
    "variant",
    "impl",
    "env",
    "gpu",
    "run",
    "role",
    "status",
    "reason",
    "caveat",
    "notes",
]
_SHOWN += ["time_us", "time_high_us", "tflops", "gb_s", "of_roofline"]
_SHOWN += ["kernel_error", "host_us", "library"]


def every_cell(report: Report) -> dict[str, Any]:
    frame = as_ranked(report.frame[report.frame["role"] != "ceiling"])
    places = {_key(row): place for place, row in enumerate(records(frame[_KEY]))}
    names: dict[str, int] = {}
    cells = [
        {name: _rounded(row[name]) for name in _SHOWN}
        | {
            "method": ", ".join(row[name] for name in SETTING[1:]),
            "colour": (style_of(row["impl"]) if row["role"] == "contender" else YARDSTICK).colour,
            "samples": row["samples_us"] or [],
            "kernels": [
                [
                    names.setdefault(kernel.name, len(names)),
                    kernel.start_us,
                    kernel.end_us,
                    resources(kernel),
                ]
                for kernel in (row["trace"] if row["status"] == "ok" else [])
            ],
        }
        for row in records(frame)
    ]
    # A cell may be compared only with those on its line, which share a method and inputs.
    lines = [
        [places[_key(row | {"suite": section.first["suite"]})] for row in rows.values()]
        for section in report.sections
        for rows in section.measured.values()
    ]
    return {"cells": cells, "lines": lines, "kernelNames": list(names)}


def _key(row: Row) -> tuple[str, ...]:
    return tuple(row[name] for name in _KEY)


def _rounded(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value
