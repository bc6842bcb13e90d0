"""The plots of an operation that is rated in FLOPs. Each says whether it left something out."""

import math
import textwrap
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from narrowbench.harness.records.operations.description import MEMORY
from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.plots.axes import Series, ceiling_rate, log_scale, point_look, value_range
from narrowbench.reports.plots.styles import INK

_MOST_PANELS, _MOST_POINTS = 12, 400

Panel = tuple[tuple[str, Any], ...]


def tflops(figure: Figure, series: list[Series], ceilings: pd.DataFrame) -> bool:
    """Against the first axis, with a panel for each combination of the others."""
    rows = [row for item in series for row in item.rows]
    panels, sizes = list(dict.fromkeys(map(_panel, rows))), list(map(_size, rows))
    shown, axis = panels[:_MOST_PANELS], next(iter(rows[0]["sizes"])).upper()
    across = 2 if len(shown) == 4 else min(3, len(shown))
    figure.set_figheight(0.9 + 3.1 * (down := math.ceil(len(shown) / across)))
    for index, panel in enumerate(shown):
        axes = figure.add_subplot(down, across, index + 1)
        _against_size(axes, series, panel, 14 // across + 2)
        # A straight scale shows the gaps between rivals best, but flattens small sizes to nothing.
        if max(sizes) / min(sizes) > 100:
            log_scale(axes, "y", *value_range(series, "tflops"))
        else:
            axes.set_ylim(0, 1.05 * value_range(series, "tflops")[1])
        names = (f"{name.upper()}\u00a0=\u00a0{size}" for name, size in panel)
        title = textwrap.fill(", ".join(names), 96 // across).replace("\u00a0", " ")
        axes.set(title=title, ylabel="TFLOPS" * (index % across == 0))
        axes.set_xlabel(axis * (index + across >= len(shown)))
    return len(panels) > len(shown)


def _size(row: Row) -> int:
    return int(next(iter(row["sizes"].values())))


def _panel(row: Row) -> Panel:
    mode = [("mode", row["mode"])] if row["mode"] else []
    return (*row["sizes"].items(), *mode)[1:]


def _against_size(axes: Axes, series: list[Series], panel: Panel, labels: int) -> None:
    lines = [
        sorted((_size(row), row["tflops"] or math.nan) for row in item.rows if _panel(row) == panel)
        for item in series
    ]
    sizes = sorted({size for points in lines for size, _ in points})
    # A few sizes stand evenly, however far apart they are.
    place = {size: index if len(sizes) <= labels else size for index, size in enumerate(sizes)}
    for item, points in zip(series, lines, strict=True):
        points = points[:: 1 + len(points) // _MOST_POINTS]
        axes.plot([place[size] for size, _ in points], [rate for _, rate in points], **item.look)
    if len(sizes) > labels:
        log_scale(axes, "x", sizes[0], sizes[-1])
        sizes = _spaced(sizes, labels)
    axes.set_xticks([place[size] for size in sizes], list(map(str, sizes)))


def _spaced(values: list[int], most: int) -> list[int]:
    """Keep those whose labels do not touch on a logarithmic axis."""
    step, kept = (values[-1] / values[0]) ** (1 / (most + 1)), [values[-1]]
    for value in values[-2::-1]:
        kept += [value] if value * step <= kept[-1] else []
    return kept


def roofline(figure: Figure, series: list[Series], ceilings: pd.DataFrame) -> bool:
    axes, xs = figure.add_subplot(), []
    figure.set_figheight(5)
    for item in series:
        rows = [row for row in item.rows if row["tflops"] and row["gb_s"]]
        rows = rows[:: 1 + len(rows) // _MOST_POINTS]
        intensities = [1000 * row["tflops"] / row["gb_s"] for row in rows]
        axes.plot(intensities, [row["tflops"] for row in rows], alpha=0.85, **point_look(item))
        xs += intensities
    (bottom, top), left, right = (
        value_range(series, "tflops"),
        min(xs, default=1),
        max(xs, default=1),
    )
    copy = ceiling_rate(ceilings, MEMORY, "gb_s")
    for dtype in ceilings["ceiling_of"].dropna().unique():
        if copy and (peak := ceiling_rate(ceilings, dtype, "tflops")):
            ridge = 1000 * peak / copy
            top, right, start = max(top, peak * 1.3), max(right, 3 * ridge), min(left, ridge) / 2
            axes.plot(
                [start, ridge, right * 100],
                [start * copy / 1000, peak, peak],
                color=INK,
                linewidth=1,
            )
            label = f"{dtype.upper()} matmul, {peak:.4g} TFLOPS"
            axes.annotate(label, (ridge, peak), (-14, 2), textcoords="offset points", ha="right")
    log_scale(axes, "x", left, right)
    log_scale(axes, "y", bottom, top)
    slope = f". The slope is the copy rate, {copy:.4g} GB/s." if copy else ""
    axes.set(xlabel=f"FLOP per byte{slope}", ylabel="TFLOPS")
    return any(len(item.rows) >= _MOST_POINTS for item in series)
