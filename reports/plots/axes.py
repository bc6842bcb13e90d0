"""What the kinds of plot share."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.tables.table import printable


@dataclass(frozen=True)
class Series:
    name: str
    rows: list[Row]
    look: dict[str, Any]


def short(text: str, limit: int) -> str:
    text = printable(text)
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def point_look(item: Series) -> dict[str, Any]:
    return item.look | {"linestyle": "none"}


def log_scale(axes: Axes, which: str, low: float, high: float) -> None:
    """Label it with plain numbers, and more of them where it spans little."""
    getattr(axes, f"set_{which}scale")("log")
    getattr(axes, f"set_{which}lim")(low / 1.3, high * 1.3)
    axis = getattr(axes, f"{which}axis")
    steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 5 else (1, 1.5, 2, 3, 4, 5, 7)
    axis.set_major_locator(ticker.LogLocator(subs=steps, numticks=12))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def value_range(series: list[Series], value: str) -> tuple[float, float]:
    values = [row[value] for item in series for row in item.rows if row[value]] or [1]
    return min(values), max(values)


def ceiling_rate(ceilings: pd.DataFrame, of: str, rate: str) -> float | None:
    rates = ceilings[ceilings["ceiling_of"] == of][rate].dropna()
    return float(rates.max()) if len(rates) else None
