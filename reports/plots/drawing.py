"""Draw a plot as SVG, in grey ink on no background, so that it suits any theme."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from narrowbench.reports.plots.axes import short
from narrowbench.reports.plots.cache_formats import cache_formats
from narrowbench.reports.plots.curves import curves
from narrowbench.reports.plots.servers import servers
from narrowbench.reports.plots.styles import INK
from narrowbench.reports.plots.versions import across_versions
from narrowbench.reports.plots.winners import winners

_KINDS: dict[str, Callable[..., None]] = {
    "winners": winners,
    "curves": curves,
    "formats": cache_formats,
    "servers": servers,
    "versions": across_versions,
}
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


def draw(title: str, kind: str, arguments: tuple[Any, ...]) -> str:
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
        figure.suptitle(short(title, 90), fontweight="bold")
        _KINDS[kind](figure, *arguments)
        figure.savefig(
            text, format="svg", transparent=True, metadata={"Date": None, "Creator": None}
        )
    return text.getvalue()
