"""The reports for programs."""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from harness.records.jsonl import plain
from reports import summary
from reports.collate import COLUMNS, Row, collate, column_values, records
from reports.load import load_results
from reports.report import Report
from reports.sections import SETTING

_FORMULA_STARTS = ("=", "+", "-", "@")
_INNER_FORMULA = re.compile(r'([;\t][ "]*)(?=[=+@-])')
_NEEDS_QUOTES = re.compile(r'[",\n]')
_ROWS_AT_ONCE = 5000


def load_frame(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """Give the CSV's rows, with each cell's raw times in `samples_us`: a list for each round."""
    if not folders:
        raise TypeError("give at least one results folder")
    results = load_results([Path(folder).expanduser() for folder in folders])
    for warning in results.warnings:
        warnings.warn(warning, stacklevel=2)
    return collate(results)[[*COLUMNS, "samples_us"]].infer_objects().astype({"rounds": "int64"})


def render_csv(report: Report) -> str:
    starts = range(0, len(report.frame), _ROWS_AT_ONCE)
    parts = (_csv_lines(report.frame[start : start + _ROWS_AT_ONCE]) for start in starts)
    return "".join([",".join(COLUMNS) + "\n", *parts])


def _csv_lines(frame: pd.DataFrame) -> str:
    """Most columns repeat a few texts, so each is quoted once."""
    columns = []
    for name in COLUMNS:
        values = column_values(frame[name])
        if frame[name].dtype == "float64":
            columns.append(["" if value is None else repr(value) for value in values])
        else:
            fields = {value: _field(value) for value in set(values)}
            columns.append([fields[value] for value in values])
    return "".join(",".join(line) + "\n" for line in zip(*columns, strict=True))


def _field(value: Any) -> str:
    text = "" if value is None else _inert(value) if isinstance(value, str) else str(value)
    return '"{}"'.format(text.replace('"', '""')) if _NEEDS_QUOTES.search(text) else text


def render_json(report: Report) -> str:
    results = report.results
    return _json(
        {
            "rows": records(report.frame[COLUMNS]),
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
    choices = []
    for section in report.sections:
        for line, ranking in section.rankings.items():
            if rows := [section.measured[line][name] for name in ranking]:
                names = ["op", "case", "m", "n", "k", "input_digest"]
                in_env = {row["env"]: _choice(row) for row in reversed(rows)}
                tied = [_choice(section.measured[line][name]) for name in section.leaders[line][1:]]
                choices.append(
                    {name: section.first[name] for name in SETTING}
                    | {name: rows[0][name] for name in names}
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
