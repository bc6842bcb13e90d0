"""The reports for programs."""

import csv
import io
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from narrowbench.harness.records.jsonl import plain
from narrowbench.reports.analysis.collate import (
    USUAL_AXES,
    Row,
    caveat_text,
    collate,
    further_axes,
    public_columns,
    records,
)
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.analysis.sections import SETTING, leading, ranking
from narrowbench.reports.results.load import load_results
from narrowbench.reports.tables import summary

_FORMULA_STARTS = ("=", "+", "-", "@")
_INNER_FORMULA = re.compile(r'([;\t][ "]*)(?=[=+@-])')
_ROWS_AT_ONCE = 4000  # Few enough to stay in the processor's cache.
_FLOATS = TypeAdapter(list[float])


def load_frame(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """Load results folders as a pandas DataFrame, with one row for each cell.

    It has the CSV's rows, with each cell's raw times in `samples_us`: a list for each round.
    """
    if not folders:
        raise TypeError("give at least one results folder")
    results = load_results([Path(folder).expanduser() for folder in folders])
    for warning in results.warnings:
        warnings.warn(warning, stacklevel=2)
    frame = collate(results)
    return frame[[*public_columns(frame), "samples_us"]].infer_objects().astype({"rounds": "int64"})


class _Fields(dict[Any, str]):
    """The text of each value that a column has held so far."""

    def __missing__(self, value: Any) -> str:
        return self.setdefault(value, "" if pd.isna(value) else _csv_field(value))


def render_csv(report: Report) -> str:
    names = public_columns(report.frame)
    lines = [",".join(map(_csv_field, names))]
    known = {name: _Fields() for name in names}
    for start in range(0, len(report.frame), _ROWS_AT_ONCE):
        part = report.frame[start : start + _ROWS_AT_ONCE]
        rows = zip(*(_csv_column(part[name], known[name]) for name in names), strict=True)
        lines.append("\n".join(map(",".join, rows)))
    return "\n".join([*lines, ""])


def _csv_column(column: "pd.Series[Any]", known: _Fields) -> list[str]:
    """Give a column's CSV fields. Most columns repeat a few values, so each is written once."""
    if column.dtype == object:
        return list(map(known.__getitem__, column.tolist()))
    places, numbers = pd.factorize(column)
    distinct = (
        _float_texts(numbers.to_numpy()) if column.dtype == float else map(str, numbers.tolist())
    )
    # A missing number has the place -1.
    texts: list[str] = np.array([*distinct, ""], dtype=object)[places].tolist()
    return texts


def _float_texts(numbers: np.ndarray) -> list[str]:
    """Write floats as `str` does.

    This uses pydantic, which is many times quicker, and differs only in its exponents.
    """
    texts = _FLOATS.dump_json(numbers.tolist()).decode()[1:-1].split(",") if len(numbers) else []
    for place in np.flatnonzero((abs(numbers) < 1e-4) | (abs(numbers) >= 1e15)):
        texts[place] = str(float(numbers[place]))
    return texts


def _csv_field(value: object) -> str:
    text = io.StringIO()
    # Alone on its line, an empty field would be quoted.
    csv.writer(text, lineterminator="\n").writerow([_inert(str(value)), ""])
    return text.getvalue().removesuffix(",\n")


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
    """Write as JSON the fastest right kernel for each shape: of all, and in each environment."""
    choices, axes = [], [*USUAL_AXES, *further_axes(report.frame["op"])]
    for section in report.sections:
        for line, own in section.latest.items():
            # As in the summary, our kernels and emulations stand only where no library's ran.
            ranked = section.rankings[line] or ranking(own, section.contenders)
            if rows := [own[name] for name in ranked]:
                in_env = {row["env"]: _choice(row) for row in reversed(rows)}
                tied = [_choice(own[name]) for name in leading(own, ranked)[1:]]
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
    caveat = {"caveat": caveat_text(row["caveats"])} if row["caveats"] else {}
    return {name: row[name] for name in ("impl", "env", "time_us")} | caveat


def _json(value: Any) -> str:
    return json.dumps(plain(value), indent=1, allow_nan=False) + "\n"


def _inert(text: str) -> str:
    """Stop a spreadsheet from running text as a formula."""
    # Some readers start a new row at a bare carriage return, even within quotes.
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # A spreadsheet that splits at semicolons or tabs ignores the quotes of a field's middle.
    text = _INNER_FORMULA.sub(r"\1'", text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
