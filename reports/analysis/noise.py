"""Intervals. A process is one sample, so they come from the medians of rounds.

Everything here is on the logarithm of time, where noise is a fraction and a ratio is a difference.
"""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

CONFIDENCE = 0.95
# How far one process can be off, where no second round shows it.
ONE_PROCESS = 0.04
# Rounds do not show how two runs or two cards differ, so a lead between them must be at least this:
# the figure above, and the 3.5% that `compare` allows a card.
APART = 0.075
# Rounds can agree to the last digit, because a GPU's timestamps go in steps of this.
_TICK_US = 0.032
# With fewer cells than this, each has only its own rounds to go by.
_FEWEST_TO_POOL = 12
# The other cells never count for more than this many rounds, so a noisy cell stays noisy.
_MOST_BORROWED = 8.0
# A time whose interval reaches further is too noisy: among hundreds of cells, `compare` could not
# call it the same as its twin. That holds for any number of rounds from three to six.
_WIDEST_INTERVAL = 0.02

Rounds = Sequence[float]


@dataclass(frozen=True)
class Estimate:
    """A time, or a ratio of two."""

    value: float
    variance: float  # Of one round.
    freedom: float  # Zero if nothing was repeated.
    weight: float  # The variance of the value, as a multiple of one round's.
    time_us: float

    def interval(self, tested: float = 1) -> tuple[float, float] | None:
        """Give the confidence interval, or None if the noise is not known.

        All the `tested` intervals hold at once, with the stated confidence.
        """
        if not self.freedom:
            return None
        spread = _quantile(self.freedom, tested) * math.sqrt(self.variance * self.weight)
        factor = math.exp(min(spread, 50))
        return self.value / factor, self.value * factor

    def chance(self) -> float:
        """Give the chance of a ratio this far from 1, either way, if nothing had changed."""
        if not self.freedom:
            return 1.0
        from scipy import special

        distance = abs(math.log(self.value)) / math.sqrt(self.variance * self.weight)
        return 2 * float(special.stdtr(self.freedom, -distance))


def time_of(rounds: Rounds) -> Estimate:
    return _estimate(statistics.median(rounds), rounds)


def ratio_of(new: Rounds, old: Rounds) -> Estimate:
    return _estimate(statistics.median(new) / statistics.median(old), new, old)


def is_noisy(rounds: Rounds) -> bool:
    """Tell whether the time's interval is too wide.

    This sees only the spread, never a rival or a baseline, so stopping on it favours no time.
    """
    estimate = time_of(rounds)
    interval = estimate.interval()
    return interval is not None and interval[1] > estimate.value * (1 + _WIDEST_INTERVAL)


def _estimate(value: float, *sides: Rounds) -> Estimate:
    squares, freedom, weight = 0.0, 0, 0.0
    for side in sides:
        if len(side) > 1:
            logs = [math.log(time) for time in side]
            mean = sum(logs) / len(logs)
            squares += sum((log - mean) ** 2 for log in logs)
            freedom += len(side) - 1
        # The median of three or more varies about 1.2 times as much as their mean.
        weight += (1.2**2 if len(side) > 2 else 1) / len(side)
    time_us = min(map(min, sides))
    variance = squares / max(1, freedom) + (_TICK_US / time_us) ** 2 / 12
    return Estimate(value, variance, freedom, weight, time_us)


@functools.cache
def _quantile(freedom: float, tested: float) -> float:
    from scipy import special  # Slow to import, and one round has no use for it.

    return float(special.stdtrit(freedom, 1 - (1 - CONFIDENCE) / (2 * tested)))


def pooled(estimates: list[Estimate]) -> list[Estimate]:
    """Steady each variance with those of cells that take about as long.

    A few rounds say little about one cell's noise, but a hundred cells say much about what is
    usual. This is Smyth's moderated t (2004), with a trend in time. The more the cells' noise
    really differs, the less is borrowed.
    """
    repeated = [item for item in estimates if item.freedom]
    if len(repeated) < _FEWEST_TO_POOL:
        return estimates
    from scipy import special

    halves = np.array([item.freedom / 2 for item in repeated])
    logs = np.log([item.variance for item in repeated]) - _log_bias(halves)
    terms = np.column_stack([np.ones(len(logs)), np.log([item.time_us for item in repeated])])
    trend = terms @ np.linalg.lstsq(terms, logs)[0]
    real_spread = np.var(logs - trend, ddof=2) - special.polygamma(1, halves).mean()
    candidates = np.linspace(0.1, _MOST_BORROWED, 80)
    borrowed = candidates[np.abs(special.polygamma(1, candidates / 2) - real_spread).argmin()]
    usual = iter(np.exp(trend + _log_bias(borrowed / 2)))

    def steadied(item: Estimate) -> Estimate:
        freedom = float(item.freedom + borrowed)
        variance = (item.freedom * item.variance + borrowed * next(usual)) / freedom
        return replace(item, variance=float(variance), freedom=freedom)

    return [steadied(item) if item.freedom else item for item in estimates]


def _log_bias(half_freedom: np.ndarray) -> np.ndarray:
    """Give by how much the logarithm of a sample variance is too low, on average."""
    from scipy import special

    bias: np.ndarray = special.digamma(half_freedom) - np.log(half_freedom)
    return bias
