"""Whether one server gives more tokens a second than another, beyond the noise of their starts."""

import statistics
from collections.abc import Sequence

from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.advice.findings import Served

# Where the host sets the pace, the published starts of one server differ by up to this much.
BETWEEN_STARTS = 0.1


def mean_rate(served: Sequence[Served]) -> float:
    """Give the tokens a second, as the geometric mean over the numbers of users, or 0 if none."""
    return statistics.geometric_mean(item.tokens_per_second for item in served) if served else 0


def is_surely_faster(new: Sequence[Served], old: Sequence[Served]) -> bool:
    ratio = noise.ratio_of(_by_start(new), _by_start(old))
    low, _ = ratio.interval() or (ratio.value / (1 + BETWEEN_STARTS), None)
    return low > 1


def _by_start(served: Sequence[Served]) -> list[float]:
    starts = zip(*(item.start_rates for item in served), strict=False)
    return list(map(statistics.geometric_mean, starts))
