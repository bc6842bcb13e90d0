"""Each kernel across the versions of its vendor, with a panel for each operation."""

import math
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from narrowbench.reports.compare.trends import Trend
from narrowbench.reports.compare.upgrades import THRESHOLD
from narrowbench.reports.plots.axes import legend, short
from narrowbench.reports.plots.styles import INK, style_of

_ACROSS = 3
_FAILING = {"color": INK, "marker": "o", "markersize": 13, "fillstyle": "none", "linestyle": "none"}


def across_versions(figure: Figure, trends: list[Trend], versions: list[str]) -> None:
    ops = list(dict.fromkeys(trend.op for trend in trends))
    across = 2 if len(ops) == 4 else min(len(ops), _ACROSS)
    down = math.ceil(len(ops) / across)
    figure.set_figheight(0.8 + 2.6 * down)
    panels = {op: figure.add_subplot(down, across, index + 1) for index, op in enumerate(ops)}
    looks: dict[str, dict[str, Any]] = {}
    for trend in trends:
        style, axes = style_of(trend.impl), panels[trend.op]
        look = {"color": style.colour, "marker": style.marker, "markersize": 6, "linewidth": 1.5}
        changes = [trend.ratios.get(place, math.nan) - 1 for place in range(len(versions))]
        axes.plot(changes, **look)  # type: ignore[arg-type]
        looks[trend.impl] = look
        for place in sorted(trend.failing):
            # With no time of its own, the ring stands at the last time before it.
            earlier = [ratio for at, ratio in trend.ratios.items() if at <= place] or [1]
            axes.plot(place, earlier[-1] - 1, **_FAILING | {"color": style.colour})  # type: ignore[arg-type]
    for op, axes in panels.items():
        _label(axes, op, versions, is_crowded=across * len(versions) > 8)
    figure.supylabel("Time, against its first version", fontsize=10)
    if any(trend.failing for trend in trends):
        looks["wrong or failing"] = _FAILING
    legend(figure, looks)


def _label(axes: Axes, op: str, versions: list[str], *, is_crowded: bool) -> None:
    axes.axhspan(-THRESHOLD, THRESHOLD, color=INK, alpha=0.12, linewidth=0)
    low, high = axes.get_ylim()
    # Noise must look small, even where nothing changed.
    axes.set(title=short(op, 40), ylim=(min(low, -0.1), max(high, 0.1)))
    axes.set_xlim(-0.3, len(versions) - 0.7)
    axes.set_xticks(
        range(len(versions)),
        [short(version, 20) for version in versions],
        rotation=30 * is_crowded,
        ha="right" if is_crowded else "center",
    )
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:+.0%}" if round(value, 3) else "0")
