"""The HTML report: one file, which asks the network for nothing."""

import base64
import hashlib
import json
from importlib import resources
from typing import Any

import jinja2

from narrowbench.harness.records.results import Activity
from narrowbench.reports.analysis.collate import Row, as_ranked, records
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.analysis.sections import SETTING
from narrowbench.reports.output.outline import Part
from narrowbench.reports.plots.styles import YARDSTICK, styles_of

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
    "notes",
]
_SHOWN += ["time_us", "time_high_us", "tflops", "gb_s", "of_roofline"]
_SHOWN += ["kernel_error", "host_us", "library"]


def render_html(report: Report, parts: list[Part]) -> str:
    files = resources.files(__name__)
    style, script = (files.joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters |= {"base64": _base64, "kind": lambda block: type(block).__name__}
    # With no "<" in it, the data cannot end its element.
    data = json.dumps(_data(report), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return templates.from_string(files.joinpath("page.html").read_text("utf-8")).render(
        title=report.title,
        parts=parts,
        style=style,
        script=script,
        script_digest=_base64(hashlib.sha256(script.encode()).digest()),
        data=data,
    )


def _base64(content: str | bytes) -> str:
    return base64.b64encode(content.encode() if isinstance(content, str) else content).decode()


def _data(report: Report) -> dict[str, Any]:
    frame = as_ranked(report.frame[report.frame["role"] != "ceiling"])
    styles = styles_of(frame)
    traced: dict[tuple[str, ...], list[Activity]] = {
        (row.run, *row.key[:-1]): row.kernels
        for row in report.results.measurements[::-1]
        if row.kernels
    }
    places = {_key(row): place for place, row in enumerate(records(frame[_KEY]))}
    names: dict[str, int] = {}
    cells = [
        {name: _rounded(row[name]) for name in _SHOWN}
        | {
            "method": ", ".join(row[name] for name in SETTING[1:]),
            "colour": styles.get(row["impl"], YARDSTICK).colour,
            "samples": row["samples_us"] or [],
            "kernels": [
                [names.setdefault(kernel.name, len(names)), kernel.start_us, kernel.end_us]
                for kernel in (traced.get(_key(row), []) if row["status"] == "ok" else [])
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
