"""Which value of a flag to advise. The default stays unless a rival beats it beyond doubt."""

import itertools
import math
import statistics
from collections import Counter
from dataclasses import dataclass

from narrowbench.harness.records.advice_request import AdviceRequest, phase_of
from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.advice.backend_results import BackendResult, FlagResults, Times
from narrowbench.reports.analysis.comparison_rules import Outcome, between, outcome

# Two cards of one model differ by about this much, so a smaller lead may not carry over.
MARGIN = 0.03
# No process is this far off on the device, so more rounds would not help.
_LOST_ON_DEVICE = 1 + 3 * MARGIN
OVERALL = "overall"

# How many steps of each number of tokens are added up.
Mix = dict[int, int]


@dataclass(frozen=True)
class Goal:
    """A backend serves it if it is faster on one of these mixes, and slower on none."""

    name: str
    mixes: list[Mix]


@dataclass(frozen=True)
class Ratio:
    """A rival's time on the device over the default's."""

    value: float
    low: float
    high: float

    @property
    def outcome(self) -> Outcome:
        return outcome(self.value, (self.low, self.high) if self.low else None, MARGIN)

    @property
    def is_behind(self) -> bool:
        return self.value > 1 + MARGIN


def goals_of(question: AdviceRequest) -> list[Goal]:
    """Give the goals to advise for, with the overall one first.

    Without a mix, nothing says how to trade one step for another.
    """
    if question.is_mix:
        return [Goal(OVERALL, [dict(Counter(question.tokens))])]
    phases = itertools.groupby(question.steps, phase_of)
    named = [(OVERALL, question.steps), *((name, list(steps)) for name, steps in phases)]
    return [Goal(name, [{tokens: 1} for tokens in steps]) for name, steps in named]


class BackendSelector:
    def __init__(self, contest: FlagResults, question: AdviceRequest) -> None:
        self.contest, self.goals = contest, goals_of(question)
        self._fewest_rounds = question.rounds
        default = contest.default
        # One that runs the default's kernels could win only by luck.
        self.runners = [t for t in contest.rivals if not t.fault and not t.runs_as(default)]
        # Among many comparisons one is lucky, so the intervals must all hold at once.
        self._tested = max(1, len(self.runners) * len(self.goals[0].mixes))

    def ratios(self, trial: BackendResult, goal: Goal) -> list[Ratio]:
        default, found = self.contest.default, []
        for mix in goal.mixes:
            step = noise.ratio_of(mixed(trial.device_us, mix), mixed(default.device_us, mix))
            low, high = step.interval(self._tested) or (0, math.inf)
            found.append(Ratio(step.value, low, high))
        return found

    def winners(self, goal: Goal) -> list[BackendResult]:
        """Give the backends that beat the default, the best first.

        Where the default is wrong, any that is right beats it.
        """
        fault = self.contest.default.fault
        if fault and fault.kind != "wrong":
            return []
        ready = (trial for trial in self.runners if trial.rounds >= self._fewest_rounds)
        found = [trial for trial in ready if fault or self._leads(trial, goal)]
        return sorted(found, key=lambda trial: statistics.median(_scores(trial, goal)))

    def choice(self, goal: Goal) -> BackendResult:
        """Choose the backend for a goal.

        A phase gets its own backend only if that is clearly better than the overall one.
        """
        best = next(iter(self.winners(goal)), self.contest.default)
        if goal.name == OVERALL:
            return best
        overall = self.choice(self.goals[0])
        is_better = best is not self.contest.default and (
            overall is self.contest.default or _is_ahead(best, overall, goal)
        )
        return best if is_better else overall

    def may_still_win(self, trial: BackendResult) -> bool:
        """Tell whether a backend could still win after its first round, and so gets more."""
        default = self.contest.default
        if default.fault:
            return default.fault.kind == "wrong"

        def may_win(goal: Goal) -> bool:
            new, old = trial.device_us, default.device_us
            ratios = [mixed(new, mix)[0] / mixed(old, mix)[0] for mix in goal.mixes]
            return min(ratios) <= 1 + MARGIN and max(ratios) <= _LOST_ON_DEVICE

        return any(map(may_win, self.goals))

    def close_rivals(self) -> list[BackendResult]:
        """Give the backends for which more rounds could change the advice."""
        close: list[BackendResult] = []
        for goal in self.goals:
            winners = self.winners(goal)
            tied = [t for t in winners[1:] if not _is_ahead(winners[0], t, goal, margin=0)]
            close += [winners[0], *tied] if tied else []
            if not self.contest.default.fault:
                close += [t for t in self.runners if t not in winners and self._is_open(t, goal)]
        return list(dict.fromkeys(close))

    def candidates(self) -> list[BackendResult]:
        """Give the backends that are worth trying on a server: each goal's winner.

        Without one it is the fastest that noise alone kept from winning. Where the default has no
        time, it is the fastest right one.
        """
        default = self.contest.default
        if default.fault:
            return list(filter(None, [self.fastest()]))
        won = [x for x in dict.fromkeys(map(self.choice, self.goals)) if x is not default]
        overall = self.goals[0]
        undecided = [trial for trial in self.runners if self._is_open(trial, overall)]
        return won or sorted(undecided, key=lambda x: statistics.median(_scores(x, overall)))[:1]

    def fastest(self) -> BackendResult | None:
        """Give the fastest right backend that has a name, whether or not it beats the default."""
        right = (trial for trial in self.contest.rivals if not trial.fault)
        return min(right, key=lambda x: statistics.median(_scores(x, self.goals[0])), default=None)

    def _leads(self, trial: BackendResult, goal: Goal) -> bool:
        ratios = self.ratios(trial, goal)
        return any(r.outcome is Outcome.FASTER for r in ratios) and not any(
            r.is_behind for r in ratios
        )

    def _is_open(self, trial: BackendResult, goal: Goal) -> bool:
        ratios = self.ratios(trial, goal)
        has_lost = any(r.low > 1 + MARGIN or r.value > _LOST_ON_DEVICE for r in ratios)
        may_lead = any(r.value < 1 and r.low < 1 - MARGIN for r in ratios)
        return trial.rounds >= self._fewest_rounds and may_lead and not has_lost


def crossings(first: Times, second: Times) -> list[int]:
    """Find the token counts at which the lead changes hands.

    Each lies on a straight line in the logarithms of tokens and ratio.
    """
    logs = {m: math.log(statistics.median(first[m]) / statistics.median(second[m])) for m in first}
    points = sorted(logs.items())
    clear = [place for place, (_, log) in enumerate(points) if abs(log) > math.log1p(MARGIN)]
    return [
        _zero_of(points[start : end + 1])
        for start, end in itertools.pairwise(clear)
        if points[start][1] * points[end][1] < 0
    ]


def _zero_of(points: list[tuple[int, float]]) -> int:
    """Interpolate the token count at which the ratio crosses 1.

    A near tie cannot show that the lead changes, but it does show where.
    """
    pairs = itertools.pairwise(points)
    (low, before), (high, after) = next(pair for pair in pairs if pair[0][1] * pair[1][1] <= 0)
    return round(float(f"{low * (high / low) ** (before / (before - after)):.2g}"))


def mixed(times: Times, mix: Mix) -> list[float]:
    weighted = ([count * time for time in times[tokens]] for tokens, count in mix.items())
    return list(map(sum, zip(*weighted, strict=False)))


def _scores(trial: BackendResult, goal: Goal) -> list[float]:
    """Give a backend's time for a goal in each round, as a geometric mean over the mixes.

    So every mix counts alike, however long its steps are.
    """
    by_mix = (mixed(trial.device_us, mix) for mix in goal.mixes)
    return list(map(statistics.geometric_mean, zip(*by_mix, strict=False)))


def _is_ahead(
    first: BackendResult, second: BackendResult, goal: Goal, margin: float = MARGIN
) -> bool:
    return between(_scores(first, goal), _scores(second, goal), margin=margin) is Outcome.FASTER
