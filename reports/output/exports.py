"""The reports for programs."""

import csv
import io
import json
import operator
import os
import re
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from narrowbench.harness.records.jsonl import plain
from narrowbench.reports.analysis.collate import (
    USUAL_AXES,
    Row,
    collate,
    column_values,
    further_axes,
    public_columns,
    records,
)
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.analysis.sections import SETTING
from narrowbench.reports.results.load import load_results
from narrowbench.reports.tables import summary

_FORMULA_STARTS = ("=", "+", "-", "@")
_INNER_FORMULA = re.compile(r'([;\t][ "]*)(?=[=+@-])')
_ROWS_AT_ONCE = 20_000


def load_frame(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """Give the CSV's rows, with each cell's raw times in `samples_us`: a list for each round."""
    if not folders:
        raise TypeError("give at least one results folder")
    results = load_results([Path(folder).expanduser() for folder in folders])
    for warning in results.warnings:
        warnings.warn(warning, stacklevel=2)
    frame = collate(results)
    return frame[[*public_columns(frame), "samples_us"]].infer_objects().astype({"rounds": "int64"})


def render_csv(report: Report) -> str:
    text, names = io.StringIO(), public_columns(report.frame)
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(names)
    for start in range(0, len(report.frame), _ROWS_AT_ONCE):
        part = report.frame[start : start + _ROWS_AT_ONCE]
        writer.writerows(zip(*(_csv_column(part[name]) for name in names), strict=True))
    return text.getvalue()


def _csv_column(column: "pd.Series[Any]") -> list[Any]:
    values = column_values(column)
    if column.dtype != object:
        return values
    # Most columns repeat a few texts, so each is made safe once.
    safe = {value: _inert(value) for value in set(values) if isinstance(value, str)}
    return (
        values
        if all(map(operator.eq, safe, safe.values()))
        else list(map(safe.get, values, values))
    )


def render_json(report: Report) -> str:
    results = report.results
    return _json(
        {
            "rows": records(report.frame[public_columns(report.frame)]),
            "warnings": summary.warnings(results, report.frame),
            "runs": [
                {name: value for name, value in vars(run).items() if name != "plan"}
                for run in results.runs.values()
            ],
            "processes": results.processes,
        }
    )


def render_best(report: Report) -> str:
    """The fastest right kernel for each shape: of all, and within each environment."""
    choices, axes = [], [*USUAL_AXES, *further_axes(report.frame["op"])]
    for section in report.sections:
        for line, ranking in section.rankings.items():
            if rows := [section.measured[line][name] for name in ranking]:
                in_env = {row["env"]: _choice(row) for row in reversed(rows)}
                tied = [_choice(section.measured[line][name]) for name in section.leaders[line][1:]]
                choices.append(
                    {name: section.first[name] for name in SETTING}
                    | {"op": rows[0]["op"], "case": rows[0]["case"]}
                    | {axis: rows[0]["sizes"].get(axis) for axis in axes}
                    | {"input_digest": rows[0]["input_digest"]}
                    | {
                        "best": _choice(rows[0]),
                        "tied": tied,
                        "by_env": dict(sorted(in_env.items())),
                    }
                )
    return _json(choices)


def _choice(row: Row) -> dict[str, Any]:
    return {name: row[name] for name in ("impl", "env", "time_us")}


def _json(value: Any) -> str:
    return json.dumps(plain(value), indent=1, allow_nan=False) + "\n"


def _inert(text: str) -> str:
    """Stop a spreadsheet from running text as a formula."""
    # Some readers start a new row at a bare carriage return, even within quotes.
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # A spreadsheet that splits at semicolons or tabs ignores the quotes of a field's middle.
    text = _INNER_FORMULA.sub(r"\1'", text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
