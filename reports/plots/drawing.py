"""Draw the plots as SVG, in grey ink on no background, so that they suit any theme."""

import io
import math
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

import matplotlib
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from reports.collate import Row
from reports.plots.styles import INK, YARDSTICK, Style
from reports.sections import SETTING, Section
from reports.table import printable

_MOST_WEIGHTS, _MOST_SHAPES, _MOST_POINTS, _MOST_SERIES = 12, 32, 400, 24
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


@dataclass(frozen=True)
class Series:
    name: str
    rows: list[Row]
    look: dict[str, Any]


def draw(
    kind: str, title: str, section: Section, styles: dict[str, Style], ceilings: pd.DataFrame
) -> str:
    series = _series(section, styles)
    if kind == "error":
        # A whole layer is given inputs that quantise without loss, so its error says nothing.
        series = [item for item in series if item.rows[0]["format_error"] is not None] or series
    alike = ceilings[(ceilings[SETTING] == [section.first[name] for name in SETTING]).all(axis=1)]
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
        left_out = _KINDS[kind](figure, series, alike) or len(series) == _MOST_SERIES
        figure.suptitle(_short(title, 90) + " (a part)" * left_out, fontweight="bold")
        _legend(figure, series, with_lines=kind == "tflops")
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
            found.append(Series(_short(name, 44), rows, look))
            repeats[impl] += 1
    return found


def _short(text: str, limit: int) -> str:
    text = printable(text)
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def _legend(figure: Figure, series: list[Series], *, with_lines: bool) -> None:
    handles = [Line2D([], [], **(item.look if with_lines else _points(item))) for item in series]
    across = max(1, min(len(series), 120 // (6 + max(len(item.name) for item in series))))
    figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(series) / across))
    # A label that starts with an underscore would be dropped.
    labels = [f" {item.name}" for item in series]
    figure.legend(handles, labels, loc="outside lower center", ncols=across, handletextpad=0.2)


def _points(item: Series) -> dict[str, Any]:
    return item.look | {"linestyle": "none"}


def _log(axes: Axes, which: str, low: float, high: float) -> None:
    """Label it with plain numbers, and more of them where it spans little."""
    getattr(axes, f"set_{which}scale")("log")
    getattr(axes, f"set_{which}lim")(low / 1.3, high * 1.3)
    axis = getattr(axes, f"{which}axis")
    steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 5 else (1, 1.5, 2, 3, 4, 5, 7)
    axis.set_major_locator(ticker.LogLocator(subs=steps, numticks=12))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def _range(series: list[Series], value: str) -> tuple[float, float]:
    values = [row[value] for item in series for row in item.rows if row[value]] or [1]
    return min(values), max(values)


def _tflops(figure: Figure, series: list[Series], ceilings: pd.DataFrame) -> bool:
    weights = list(dict.fromkeys((row["n"], row["k"]) for item in series for row in item.rows))
    shown = weights[:_MOST_WEIGHTS]
    across = 2 if len(shown) == 4 else min(3, len(shown))
    down, (fewest, most) = math.ceil(len(shown) / across), _range(series, "m")
    figure.set_figheight(0.9 + 3.1 * down)
    for index, weight in enumerate(shown):
        axes = figure.add_subplot(down, across, index + 1)
        _against_m(axes, series, weight, 14 // across + 2)
        # A straight scale shows the gaps between rivals best, but flattens small M to nothing.
        if most / fewest > 100:
            _log(axes, "y", *_range(series, "tflops"))
        else:
            axes.set_ylim(0, 1.05 * _range(series, "tflops")[1])
        axes.set(title="N = {}, K = {}".format(*weight), ylabel="TFLOPS" * (index % across == 0))
        axes.set_xlabel("M" * (index + across >= len(shown)))
    return len(weights) > len(shown)


def _against_m(axes: Axes, series: list[Series], weight: tuple[int, int], labels: int) -> None:
    lines = [
        sorted((r["m"], r["tflops"] or math.nan) for r in item.rows if (r["n"], r["k"]) == weight)
        for item in series
    ]
    ms = sorted({m for points in lines for m, _ in points})
    # A few values of M stand evenly, however far apart they are.
    place = {m: index if len(ms) <= labels else m for index, m in enumerate(ms)}
    for item, points in zip(series, lines, strict=True):
        points = points[:: 1 + len(points) // _MOST_POINTS]
        axes.plot([place[m] for m, _ in points], [rate for _, rate in points], **item.look)
    if len(ms) > labels:
        _log(axes, "x", ms[0], ms[-1])
        ms = _spaced(ms, labels)
    axes.set_xticks([place[m] for m in ms], list(map(str, ms)))


def _spaced(values: list[int], most: int) -> list[int]:
    """Keep those whose labels do not touch on a logarithmic axis."""
    step, kept = (values[-1] / values[0]) ** (1 / (most + 1)), [values[-1]]
    for value in values[-2::-1]:
        kept += [value] if value * step <= kept[-1] else []
    return kept


def _ceiling(ceilings: pd.DataFrame, op: str, rate: str) -> float | None:
    rates = ceilings[ceilings["op"] == op][rate].dropna()
    return float(rates.max()) if len(rates) else None


def _roofline(figure: Figure, series: list[Series], ceilings: pd.DataFrame) -> bool:
    axes, xs = figure.add_subplot(), []
    figure.set_figheight(5)
    for item in series:
        rows = [row for row in item.rows if row["tflops"] and row["gb_s"]]
        rows = rows[:: 1 + len(rows) // _MOST_POINTS]
        intensities = [1000 * row["tflops"] / row["gb_s"] for row in rows]
        axes.plot(intensities, [row["tflops"] for row in rows], alpha=0.85, **_points(item))
        xs += intensities
    (bottom, top), left, right = _range(series, "tflops"), min(xs, default=1), max(xs, default=1)
    copy = _ceiling(ceilings, "copy", "gb_s")
    for name, op in (("BF16", "bf16-gemm"), ("FP8", "fp8-unscaled-gemm"), ("FP4", "nvfp4-gemm")):
        if copy and (peak := _ceiling(ceilings, op, "tflops")):
            ridge = 1000 * peak / copy
            top, right, start = max(top, peak * 1.3), max(right, 3 * ridge), min(left, ridge) / 2
            axes.plot(
                [start, ridge, right * 100],
                [start * copy / 1000, peak, peak],
                color=INK,
                linewidth=1,
            )
            label = f"{name} matmul, {peak:.4g} TFLOPS"
            axes.annotate(label, (ridge, peak), (-14, 2), textcoords="offset points", ha="right")
    _log(axes, "x", left, right)
    _log(axes, "y", bottom, top)
    slope = f". The slope is the copy rate, {copy:.4g} GB/s." if copy else ""
    axes.set(xlabel=f"FLOP per byte{slope}", ylabel="TFLOPS")
    return any(len(item.rows) >= _MOST_POINTS for item in series)


def _bandwidth(figure: Figure, series: list[Series], ceilings: pd.DataFrame) -> bool:
    shapes = list(dict.fromkeys(row["line"] for item in series for row in item.rows))
    places = {line: index for index, line in enumerate(shapes[:_MOST_SHAPES])}
    axes, step = figure.add_subplot(), 0.7 / len(series)
    figure.set_figheight(1.5 + len(places) * max(0.28, 0.12 * len(series) + 0.1))
    for index, item in enumerate(series):
        rows = [row for row in item.rows if row["line"] in places and row["gb_s"]]
        ys = [places[row["line"]] + step * (index - (len(series) - 1) / 2) for row in rows]
        rates = [row["gb_s"] for row in rows]
        axes.hlines(ys, 0, rates, color=item.look["color"], linewidth=1.5)
        axes.plot(rates, ys, **_points(item))
    if copy := _ceiling(ceilings, "copy", "gb_s"):
        axes.axvline(copy, color=INK, linestyle="--")
    axes.set_yticks(list(places.values()), [_short(line, 40) for line in places])
    axes.set_xlabel(
        "GB/s" + (f". The dashed line is the copy rate, {copy:.4g} GB/s." if copy else "")
    )
    axes.set(xlim=(0, None), ylim=(len(places) - 0.5, -0.5))
    axes.grid(visible=False, axis="y")
    return len(shapes) > len(places)


def _error(figure: Figure, series: list[Series], ceilings: pd.DataFrame) -> bool:
    """A point for each format: a product has one, and a cast one for each mode."""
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
                speed = geometric_mean(row[rate] for row in rows)
                axes.plot(error, speed, **_points(series[index]))
                parts = (mode or "").split("_")
                formats[next((part for part in parts if "mx" in part), "")].append(error)
                marks.append((error, speed, " ".join(part for part in parts if "mx" not in part)))
    for name, errors in formats.items():
        axes.annotate(
            _short(name.upper(), 8),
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
        label = _short(", ".join(dict.fromkeys(texts)), 36)
        side = -1 if x > right / 2 else 1
        options: Any = {"textcoords": "offset points", "va": "center", "fontsize": 8}
        axes.annotate(label, (x, y), (10 * side, 0), ha="left" if side > 0 else "right", **options)


def _total_error(row: Row) -> float:
    """A product's two errors are independent. A cast's kernel error is ties, which cost nothing."""
    format_error: float = row["format_error"]
    return math.hypot(format_error, row["kernel_error"]) if row["tflops"] else format_error


_KINDS = {"tflops": _tflops, "roofline": _roofline, "bandwidth": _bandwidth, "error": _error}
