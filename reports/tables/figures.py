"""How figures are written in tables."""

import math
from typing import Any

import pandas as pd

ABSENT = "-"
UNTUNED, HOST_BOUND = "†", "⌛"


def _is_absent(value: Any) -> bool:
    return value is None or value is pd.NA or value != value


def figure(value: Any) -> str:
    """Write a number with three significant digits or more, never in exponent form."""
    if _is_absent(value):
        return ABSENT
    if abs(value) >= 100:
        return f"{value:.0f}"
    decimals = max(0, 2 - math.floor(math.log10(abs(float(f"{value:.3g}"))))) if value else 0
    return f"{value:.{decimals}f}"


def fraction(value: Any) -> str:
    return ABSENT if _is_absent(value) else f"{value:.2f}"


def ratio(value: Any) -> str:
    if _is_absent(value):
        return ABSENT
    return f"{value:.2f}x" if value >= 0.1 else f"{value:.2g}x"


def error(value: Any) -> str:
    if _is_absent(value):
        return ABSENT
    return f"{value:.1e}" if 0 < value < 1e-4 else figure(value)


def text(value: Any) -> str:
    return ABSENT if _is_absent(value) else str(value)


def some(names: list[str], most: int) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + f" and {more} more" * (more > 0)
