"""The CSV and JSON reports: the same rows, for programs."""

import csv
import io
import json
from typing import Any

import pandas as pd

from harness.records.jsonl import plain
from reports.collate import COLUMNS, collate
from reports.load import Results
from reports.summary import warnings

_FORMULA_STARTS = ("=", "+", "-", "@")


def render_csv(results: Results, baselines: list[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([_inert(row[name]) for name in COLUMNS] for row in _rows(collate(results)))
    return text.getvalue()


def render_json(results: Results, baselines: list[str]) -> str:
    frame = collate(results)
    report = {
        "rows": _rows(frame),
        "warnings": warnings(results, frame),
        "runs": [
            {name: value for name, value in plain(run).items() if name != "plan"}
            for run in results.runs.values()
        ],
        "processes": plain(results.processes),
    }
    return json.dumps(report, indent=1, allow_nan=False) + "\n"


def _rows(frame: pd.DataFrame) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = plain(frame[COLUMNS].to_dict("records"))
    return rows


def _inert(value: Any) -> Any:
    """Stop a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    # A bare carriage return is not quoted by the writer, and would start a new row.
    value = value.replace("\r\n", "\n").replace("\r", "\n")
    return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) else value
