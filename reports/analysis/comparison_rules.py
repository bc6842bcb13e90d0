"""The two rules of every comparison: who may compete, and who is faster."""

from enum import StrEnum

from narrowbench.reports.analysis import noise

OWN, EMULATION = "narrowbench/", "/emulated"
# Within one run, a smaller lead is not worth a choice, however sure it is.
LEAST_LEAD = 0.01
# How far past the margin an interval may reach, and the two still be tied.
TIE_REACH = 0.05


def competes(impl: str) -> bool:
    """Say whether a kernel may be ranked. Our own and the emulations only show the headroom."""
    return not (impl.startswith(OWN) or impl.endswith(EMULATION))


class Outcome(StrEnum):
    FASTER = "faster"
    SLOWER = "slower"
    TIED = "tied"
    INCONCLUSIVE = "inconclusive"


def outcome(ratio: float, interval: tuple[float, float] | None, margin: float) -> Outcome:
    """Judge one time over another.

    A lead must be beyond the noise and over the margin. A tie must rule out a far larger lead.
    """
    if interval is None:
        return Outcome.INCONCLUSIVE
    (low, high), limit = interval, 1 + margin
    if low > 1 and ratio > limit:
        return Outcome.SLOWER
    if high < 1 and ratio < 1 / limit:
        return Outcome.FASTER
    is_close = max(ratio, 1 / ratio) <= limit and max(high, 1 / low) <= limit + TIE_REACH
    return Outcome.TIED if is_close else Outcome.INCONCLUSIVE


def between(
    first: noise.Rounds, other: noise.Rounds, *, is_apart: bool = False, margin: float = LEAST_LEAD
) -> Outcome:
    """Judge the first kernel against its rival. `is_apart` is for two runs, or two cards."""
    ratio = noise.ratio_of(first, other)
    # One round of each shows no noise, so it is taken to be the most that a process has shown.
    assumed = ratio.value / (1 + noise.ONE_PROCESS), ratio.value * (1 + noise.ONE_PROCESS)
    return outcome(ratio.value, ratio.interval() or assumed, noise.APART if is_apart else margin)
