"""Draw a plot as SVG, in grey ink on no background, so that it suits any theme."""

import io
import math
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from narrowbench.reports.analysis.sections import SETTING, Section
from narrowbench.reports.compare.trends import Trend
from narrowbench.reports.plots.axes import Series, point_look, short
from narrowbench.reports.plots.bandwidth import bandwidth
from narrowbench.reports.plots.flops import roofline, tflops
from narrowbench.reports.plots.styles import INK, YARDSTICK, Style
from narrowbench.reports.plots.tradeoff import speed_against_error
from narrowbench.reports.plots.versions import across_versions

_MOST_SERIES = 24
_KINDS = {
    "tflops": tflops,
    "roofline": roofline,
    "bandwidth": bandwidth,
    "error": speed_against_error,
}
_DASHES = ["-", "--", "-.", ":"]
_SETTINGS: Any = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor"], INK),
    **dict.fromkeys(["xtick.color", "ytick.color", "grid.color"], INK),
    "font.size": 10,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.titlesize": 10,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.2,
    "legend.frameon": False,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "narrowbench",
}


def draw(
    title: str, kind: str, section: Section, styles: dict[str, Style], ceilings: pd.DataFrame
) -> str:
    series = _series(section, styles)
    if kind == "error":
        # A whole layer is given inputs that quantise without loss, so its error says nothing.
        series = [item for item in series if item.rows[0]["format_error"] is not None] or series
    alike = ceilings[(ceilings[SETTING] == [section.first[name] for name in SETTING]).all(axis=1)]

    def fill(figure: Figure) -> None:
        left_out = _KINDS[kind](figure, series, alike) or len(series) == _MOST_SERIES
        figure.suptitle(short(title, 90) + " (a part)" * left_out, fontweight="bold")
        _legend(figure, series, with_lines=kind == "tflops")

    return _svg(fill)


def draw_versions(
    title: str, trends: list[Trend], versions: list[str], styles: dict[str, Style]
) -> str:
    def fill(figure: Figure) -> None:
        figure.suptitle(short(title, 90), fontweight="bold")
        _legend(figure, across_versions(figure, trends, versions, styles), with_lines=True)

    return _svg(fill)


def _svg(fill: Callable[[Figure], None]) -> str:
    text = io.StringIO()
    with (
        matplotlib.rc_context(matplotlib.rcParamsDefault),
        matplotlib.rc_context(_SETTINGS),
        warnings.catch_warnings(),
    ):
        # The reader's own fonts draw the text.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        warnings.filterwarnings("ignore", "constrained_layout not applied")
        figure = Figure(layout="constrained", figsize=(9, 4.2))
        fill(figure)
        figure.savefig(
            text, format="svg", transparent=True, metadata={"Date": None, "Creator": None}
        )
    return text.getvalue()


def _series(section: Section, styles: dict[str, Style]) -> list[Series]:
    found, repeats = [], Counter[str]()
    for name in section.columns[:_MOST_SERIES]:
        if rows := [line[name] for line in section.measured.values() if name in line]:
            impl = rows[0]["impl"]
            style, repeat = styles.get(impl, YARDSTICK), repeats[impl]
            look = {"color": style.colour, "marker": style.marker, "markersize": 5.5 + 2 * repeat}
            # Another version of one implementation keeps its colour, and is hollow.
            look |= {"fillstyle": "none" if repeat else "full", "linewidth": 1.5}
            look["linestyle"] = _DASHES[repeat % 3 if name in section.contenders else 3]
            found.append(Series(short(name, 44), rows, look))
            repeats[impl] += 1
    return found


def _legend(figure: Figure, series: list[Series], *, with_lines: bool) -> None:
    handles = [Line2D([], [], **(item.look if with_lines else point_look(item))) for item in series]
    across = max(1, min(len(series), 120 // (6 + max(len(item.name) for item in series))))
    figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(series) / across))
    # A label that starts with an underscore would be dropped.
    labels = [f" {item.name}" for item in series]
    figure.legend(handles, labels, loc="outside lower center", ncols=across, handletextpad=0.2)
