"""What the advice is made of, on a screen and in Markdown."""

from collections.abc import Callable
from dataclasses import dataclass

from narrowbench.reports.tables import figures
from narrowbench.reports.tables.table import Table

# An interval is even in logarithms, so a wide one is too lopsided for a ±.
_WIDEST_SPREAD = 0.25


@dataclass(frozen=True)
class Typed:
    """A command line, or other lines that must keep their letters' places."""

    lines: list[str]
    language: str = "sh"


# A string is a paragraph, and a list is bullets.
Block = str | list[str] | Table | Typed


def speedup(value: float | None, ends: tuple[float, float] | None) -> str:
    return figures.ratio(value) + spread(value, ends, figures.ratio)


def spread(
    value: float | None, ends: tuple[float, float] | None, shown: Callable[[float], str]
) -> str:
    if not (value and ends):
        return ""
    further = ends[1] / value - 1
    if further > _WIDEST_SPREAD:
        return f" ({shown(ends[0])} to {shown(ends[1])})"
    return f" ±{further:.1%}"
