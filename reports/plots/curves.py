"""One figure of each kernel: along the first axis, or where that does not vary, shape by shape."""

import math
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from narrowbench.reports.analysis.findings import Place
from narrowbench.reports.analysis.sections import geometric_mean
from narrowbench.reports.plots.axes import legend, short
from narrowbench.reports.plots.points import Curve, Curves
from narrowbench.reports.plots.styles import INK

_MOST_ROWS, _MOST_TICKS, _MOST_MARKERS = 24, 12, 16
_LABEL_GAP = 0.058  # Of the plot's height.


def curves(figure: Figure, data: Curves) -> None:
    axes = figure.add_subplot()
    places = [p for p in data.places if any(p in curve.values for curve in data.curves)]
    notes = [f"Left out: {data.left_out} slower or repeated kernels."] * bool(data.left_out)
    if isinstance(places[0], str):
        _by_shape(figure, axes, data, places[:_MOST_ROWS])
        notes += [f"{_MOST_ROWS} of {len(places)} shapes."] * (len(places) > _MOST_ROWS)
        axes.set_xlabel("\n".join([short(data.quantity, 70), *notes]))
        return
    _by_size(axes, data, sorted(map(int, places)))
    if any(own[1:] for curve in data.curves for own in curve.values.values()):
        notes.insert(0, f"A point is a geometric mean over the shapes with that {data.axis}.")
    axes.set(xlabel=data.axis, ylabel=short(data.quantity, 50))
    figure.supxlabel(" ".join(notes), fontsize=9)


def _look(curve: Curve) -> dict[str, Any]:
    return {
        "color": curve.style.colour,
        "marker": curve.style.marker,
        "markersize": 8 if curve.is_repeat else 6,
        "fillstyle": "none" if curve.is_repeat else "full",
        "linestyle": ":" if not curve.is_choice else "--" if curve.is_repeat else "-",
        "linewidth": 1.6,
    }


def _by_size(axes: Axes, data: Curves, sizes: list[int]) -> None:
    ends, every = [], []
    for curve in data.curves:
        own = [size for size in sizes if size in curve.values]
        means = [geometric_mean(curve.values[size]) for size in own]
        axes.plot(own, means, markevery=1 + len(own) // _MOST_MARKERS, **_look(curve))
        ends.append((means[-1], curve))
        every += means
    axes.set_xscale("log")
    ticks = _spaced(sizes)
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    _scale(axes, "y", data, every)
    _name_ends(axes, ends)


def _name_ends(axes: Axes, ends: list[tuple[float, Curve]]) -> None:
    """Label the curves in the order of their ends, moving apart the labels that would touch."""
    ends = sorted(ends, key=lambda end: end[0])
    to_height = axes.transScale + axes.transLimits
    height = -1.0
    for index, (value, curve) in enumerate(ends):
        wanted = to_height.transform((1, value))[1]
        height = min(max(wanted, height + _LABEL_GAP), 1 - _LABEL_GAP * (len(ends) - 1 - index))
        axes.plot(1.02, height, transform=axes.transAxes, clip_on=False, **_look(curve))
        axes.text(
            1.04, height, short(curve.name, 42), transform=axes.transAxes, va="center", size=9
        )


def _by_shape(figure: Figure, axes: Axes, data: Curves, places: list[Place]) -> None:
    step, every = 0.6 / len(data.curves), []
    figure.set_figheight(1.5 + len(places) * max(0.3, 0.07 * len(data.curves)))
    looks: dict[str, dict[str, Any]] = {
        curve.name: _look(curve) | {"linestyle": "none"} for curve in data.curves
    }
    for index, curve in enumerate(data.curves):
        offset = step * (index - (len(data.curves) - 1) / 2)
        rows = [y for y, place in enumerate(places) if place in curve.values]
        values = [curve.values[places[y]][0] for y in rows]
        axes.plot(values, [y + offset for y in rows], **looks[curve.name])
        every += values
    for y in range(0, len(places), 2):
        axes.axhspan(y - 0.5, y + 0.5, color=INK, alpha=0.08, linewidth=0)
    axes.set_yticks(range(len(places)), [short(str(place), 44) for place in places], fontsize=9)
    axes.set_ylim(len(places) - 0.5, -0.5)
    axes.grid(visible=False, axis="y")
    _scale(axes, "x", data, every)
    legend(figure, looks)


def _scale(axes: Axes, which: str, data: Curves, values: list[float]) -> None:
    """Set an axis's scale, with a rule at 1: the default's speed, or the roofline."""
    rule = axes.axhline if which == "y" else axes.axvline
    rule(1, color=INK, linewidth=1, zorder=1)
    low, high = min(*values, 1), max(*values, 1)
    if not data.is_ratio:
        axes.set(**{f"{which}lim": (0, 1.06 * high)})
        return
    # Twice as fast and half as fast are equally far from the rule.
    axes.set(**{f"{which}scale": "log", f"{which}lim": (low / 1.1, high * 1.1)})
    axis, span = getattr(axes, f"{which}axis"), high / low
    steps = (1,) if span > 300 else (1, 2, 5) if span > 8 else (1, 1.2, 1.5, 2, 3, 4, 5, 6, 8)
    fine = (1, 1.1, 1.2, 1.4, 1.6, 1.8, 5, 6, 7, 8, 9)
    axis.set_major_locator(ticker.LogLocator(subs=steps if span > 1.8 else fine, numticks=12))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axis.set_minor_locator(ticker.NullLocator())


def _spaced(sizes: list[int]) -> list[int]:
    """Keep the sizes whose labels do not touch on a logarithmic axis."""
    step, kept = math.pow(sizes[-1] / sizes[0], 1 / (_MOST_TICKS + 1)), [sizes[-1]]
    for size in sizes[-2::-1]:
        kept += [size] if size * step <= kept[-1] else []
    return kept
