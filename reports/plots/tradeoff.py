"""Speed against error."""

import math
from collections import defaultdict
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.operations.description import Mode
from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.analysis.sections import geometric_mean
from narrowbench.reports.plots.axes import Series, point_look, short


def speed_against_error(figure: Figure, series: list[Series], ceilings: pd.DataFrame) -> bool:
    """A point for each format: an operation with modes has one for each."""
    axes, rate = figure.add_subplot(), "tflops" if series[0].rows[0]["tflops"] else "gb_s"
    groups: dict[str | None, dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for index, item in enumerate(series):
        for row in (row for row in item.rows if row[rate] and row["format_error"] is not None):
            groups[row["mode"]][index].append(row)
    formats: dict[str, list[float]] = defaultdict(list)
    marks: list[tuple[float, float, str]] = []
    for mode, by_series in groups.items():
        shared = set.intersection(*({row["line"] for row in rows} for rows in by_series.values()))
        for index, every in by_series.items():
            if rows := [row for row in every if row["line"] in shared]:
                error = 100 * max(map(_total_error, rows))
                speed = geometric_mean([row[rate] for row in rows])
                axes.plot(error, speed, **point_look(series[index]))
                named = describe(rows[0]["op"]).modes.get(mode or "", Mode("", mode or ""))
                formats[named.format].append(error)
                marks.append((error, speed, named.label))
    for name, errors in formats.items():
        axes.annotate(
            short(name, 8),
            (max(errors), 0),
            (0, 4),
            textcoords="offset points",
            ha="center",
        )
    unit = "TFLOPS" if rate == "tflops" else "GB/s"
    axes.set(
        xlabel="Error against the unquantised result (%)",
        ylabel=f"{unit}, geometric mean",
    )
    right, top = (1.12 * limits[1] for limits in (axes.get_xlim(), axes.get_ylim()))
    axes.set(xlim=(-0.02 * right, right), ylim=(0, top))
    _label_points(axes, marks, right, top)
    return False


def _label_points(
    axes: Axes, marks: list[tuple[float, float, str]], right: float, top: float
) -> None:
    """Points that lie together share one label."""
    places: list[tuple[float, float, list[str]]] = []
    for x, y, text in (mark for mark in marks if mark[2]):
        near = (p for p in places if abs(p[0] - x) < right / 8 and abs(p[1] - y) < top / 25)
        if place := next(near, None):
            place[2].append(text)
        else:
            places.append((x, y, [text]))
    for x, y, texts in places:
        label = short(", ".join(dict.fromkeys(texts)), 36)
        side = -1 if x > right / 2 else 1
        options: Any = {"textcoords": "offset points", "va": "center", "fontsize": 8}
        axes.annotate(label, (x, y), (10 * side, 0), ha="left" if side > 0 else "right", **options)


def _total_error(row: Row) -> float:
    """A product's two errors are independent. A cast's kernel error is ties, which cost nothing."""
    format_error: float = row["format_error"]
    return math.hypot(format_error, row["kernel_error"]) if row["tflops"] else format_error
