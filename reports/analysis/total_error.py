"""The error of a quantised layer's output, in all."""

import math


def total_error(format_error: float | None, kernel_error: float | None) -> float:
    """Give the two errors together. They are independent, so their squares add up."""
    return math.hypot(format_error or 0, kernel_error or 0)
