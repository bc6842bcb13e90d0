"""The plot of an operation that is rated in bytes. It says whether it left something out."""

import pandas as pd
from matplotlib.figure import Figure

from narrowbench.harness.records.operations.description import MEMORY
from narrowbench.reports.plots.axes import Series, ceiling_rate, point_look, short
from narrowbench.reports.plots.styles import INK

_MOST_SHAPES = 32


def bandwidth(figure: Figure, series: list[Series], ceilings: pd.DataFrame) -> bool:
    shapes = list(dict.fromkeys(row["line"] for item in series for row in item.rows))
    places = {line: index for index, line in enumerate(shapes[:_MOST_SHAPES])}
    axes, step = figure.add_subplot(), 0.7 / len(series)
    figure.set_figheight(1.5 + len(places) * max(0.28, 0.12 * len(series) + 0.1))
    for index, item in enumerate(series):
        rows = [row for row in item.rows if row["line"] in places and row["gb_s"]]
        ys = [places[row["line"]] + step * (index - (len(series) - 1) / 2) for row in rows]
        rates = [row["gb_s"] for row in rows]
        axes.hlines(ys, 0, rates, color=item.look["color"], linewidth=1.5)
        axes.plot(rates, ys, **point_look(item))
    if copy := ceiling_rate(ceilings, MEMORY, "gb_s"):
        axes.axvline(copy, color=INK, linestyle="--")
    axes.set_yticks(list(places.values()), [short(line, 40) for line in places])
    axes.set_xlabel(
        "GB/s" + (f". The dashed line is the copy rate, {copy:.4g} GB/s." if copy else "")
    )
    axes.set(xlim=(0, None), ylim=(len(places) - 0.5, -0.5))
    axes.grid(visible=False, axis="y")
    return len(shapes) > len(places)
