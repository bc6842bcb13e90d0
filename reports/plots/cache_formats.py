"""What each KV cache format costs: time against error, with the bytes of a token."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from narrowbench.reports.analysis.cache_formats import FormatCosts, FormatPoint
from narrowbench.reports.plots.axes import legend, short
from narrowbench.reports.plots.styles import INK, style_of

# Labels stand in rows above the points, so that neighbours do not overlap.
_LABEL_HEIGHTS = (0.97, 0.88, 0.79)
_HEADROOM = 1.5


def cache_formats(figure: Figure, costs: FormatCosts) -> None:
    axes = figure.add_subplot()
    looks: dict[str, dict[str, Any]] = {}
    fastest: dict[str, FormatPoint] = {}
    for point in sorted(costs.points, key=lambda point: point.time_us):
        style = style_of(point.impl)
        looks[point.name] = {"color": style.colour, "marker": style.marker, "linestyle": ""}
        alpha = 1 if fastest.setdefault(point.format, point) is point else 0.45
        axes.plot(point.error, point.time_us, **looks[point.name], alpha=alpha)
    for place, point in enumerate(sorted(fastest.values(), key=lambda point: point.error)):
        axes.annotate(
            f"{point.format}\n{point.token_bytes} B",
            (point.error, point.time_us),
            (point.error, _LABEL_HEIGHTS[place % len(_LABEL_HEIGHTS)]),
            textcoords=axes.get_xaxis_transform(),
            arrowprops={"arrowstyle": "-", "color": INK, "alpha": 0.3, "shrinkB": 5},
            fontsize=8,
            ha="center",
            va="top",
        )
    axes.margins(x=0.1)
    axes.set_ylim(0, _HEADROOM * max(point.time_us for point in costs.points))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Error of the format and the kernel together", ylabel="Time (µs)")
    axes.set_title(
        f"{short(costs.shape, 100)}\n"
        "Each format's fastest kernel is labelled, with the bytes of a token in one layer."
    )
    legend(figure, looks)
