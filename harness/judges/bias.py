"""Test that stochastic rounding keeps the mean."""

import torch
from torch import Tensor

from narrowbench.harness.records.reasons import Reason

_BINS = 8
_DEVIATIONS = 6.0
# Hardware spends as few as eight random bits on a value.
_ALLOWED_BIAS = 2.0**-7


class BiasTest:
    """Pools values by sign, and by where they lie between their neighbours.

    One mean over all values would pass rounding to nearest, whose errors also cancel.
    """

    def __init__(self, device: torch.device) -> None:
        self._sums = torch.zeros(4, 2 * _BINS, dtype=torch.float64, device=device)

    def add(self, chance: Tensor, outcome: Tensor, negative: Tensor, counted: Tensor) -> None:
        """Add values to their bins.

        `chance` is how often a value should round away from zero; `outcome` is 1 if it did.
        """
        bins = (chance * _BINS).long().clamp_(0, _BINS - 1) + _BINS * negative
        # Values that do not count go to one more bin, which is dropped.
        bins = bins.masked_fill_(~counted, 2 * _BINS).flatten()
        terms = torch.ones_like(chance), chance, outcome, chance * (1 - chance)
        for sums, term in zip(self._sums, terms, strict=True):
            sums += torch.bincount(bins, term.flatten(), minlength=2 * _BINS)[: 2 * _BINS]

    def fault(self) -> Reason | None:
        count, expected, seen, variance = self._sums
        # The last term covers bins of few values, whose counts are far from normal.
        limit = _DEVIATIONS * variance.sqrt() + _ALLOWED_BIAS * count + _DEVIATIONS
        excess = (seen - expected).abs() - limit
        index = excess.argmax()
        if excess[index] <= 0:
            return None
        needed, found = (round(100 * float(x[index] / count[index]), 1) for x in (expected, seen))
        return Reason.of("biased-rounding", needed=needed, found=found)
