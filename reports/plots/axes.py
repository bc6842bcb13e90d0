"""What the kinds of plot share."""

import math
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from narrowbench.reports.tables.table import printable


def short(text: str, limit: int) -> str:
    text = printable(text)
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def legend(figure: Figure, looks: dict[str, dict[str, Any]]) -> None:
    # A label that starts with an underscore would be dropped.
    labels = [f" {short(name, 44)}" for name in looks]
    across = max(1, min(len(labels), 115 // (5 + max(map(len, labels)))))
    figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(labels) / across))
    handles = [Line2D([], [], **look) for look in looks.values()]
    figure.legend(handles, labels, loc="outside lower center", ncols=across, handletextpad=0.2)
