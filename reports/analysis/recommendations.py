"""What a reader decides from: what to use, what to avoid, and how much time is at stake.

Time at stake is in microseconds for one call, as a mean over the shapes of a finding.
"""

import itertools
import math
import statistics
from dataclasses import dataclass, replace
from functools import cached_property

from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.analysis.findings import (
    Line,
    Place,
    Ranking,
    by_place,
    joined,
    rankings_by_line,
    speedup,
    stand,
    yardstick_of,
)
from narrowbench.reports.analysis.sections import Section, geometric_mean

# A kernel is to be avoided where it takes this many times as long as the fastest.
SLOW = 1.25
_WORTH_GAINING = 1.1
# A shape drives a mean if its ratio is this far from the usual one, and twice as far as any other,
# and if it makes at least half of the difference between the two kernels.
_ODD = math.log(1.5)
_LEAST_PULL = math.log(1.03)
_FEWEST_FOR_A_MEAN = 3


@dataclass(frozen=True)
class Pick:
    standing: Ranking
    over_yardstick: float | None
    worst: str | None  # The choice that would lose the most time.
    time_at_stake_us: float


@dataclass(frozen=True)
class SpeedGap:
    """The gap between one kernel and the fastest choice, on the shapes where it is wide."""

    name: str
    spans: list[list[Place]]  # Sizes that are neighbours, or else all the modes.
    shapes: int
    of_shapes: int
    rival: str  # Most often the fastest choice there.
    ratio: float  # The slower time over the faster.
    time_at_stake_us: float


@dataclass(frozen=True)
class OutlierShape:
    """One shape on which a kernel is far slower than it usually is beside a rival."""

    slow: Row
    fast: Row
    shapes: int
    mean: float  # The slow kernel's time over its rival's, on all shapes.
    mean_without: float

    @property
    def time_at_stake_us(self) -> float:
        return float(self.slow["time_us"] - self.fast["time_us"])


@dataclass(frozen=True)
class Findings:
    section: Section

    @cached_property
    def rankings_by_line(self) -> list[Ranking]:
        return rankings_by_line(self.section)

    @cached_property
    def picks(self) -> list[Pick]:
        """Recommend kernels in as few ranges as there can be, if a tie may go either way."""
        groups: list[list[Ranking]] = []
        for standing in self.rankings_by_line:
            # Sizes join only their neighbours, but modes have no order.
            open_groups = groups if isinstance(standing.places[0], str) else groups[-1:]
            if group := next((own for own in open_groups if _agree(own, standing)), None):
                group.append(standing)
            else:
                groups.append([standing])
        return list(map(self._pick, groups))

    @cached_property
    def overall(self) -> Pick:
        """Give one pick for all the shapes. There must be a ranking."""
        return self.picks[0] if len(self.picks) == 1 else self._pick(self.rankings_by_line)

    @property
    def time_at_stake_us(self) -> float:
        return max((pick.time_at_stake_us for pick in self.picks), default=-1)

    @cached_property
    def laggards(self) -> list[SpeedGap]:
        gaps = (self._gap(name, 1, SLOW) for name in self.section.choices)
        return list(filter(None, gaps))

    @cached_property
    def headroom(self) -> list[SpeedGap]:
        """Find where one of our own kernels, or even an emulation, is faster than every choice."""
        names = (name for name in self.section.contenders if name not in self.section.choices)
        return list(filter(None, (self._gap(name, -1, _WORTH_GAINING) for name in names)))

    @cached_property
    def drivers(self) -> list[OutlierShape]:
        if not self.rankings_by_line or isinstance(self.rankings_by_line[0].places[0], str):
            return []
        standing = self.overall.standing
        found: dict[tuple[str, str], OutlierShape] = {}
        for name in self.section.choices:
            if driver := _driver(standing.lines, standing.leaders[0], name):
                found.setdefault((driver.slow["column"], driver.slow["line"]), driver)
        return list(found.values())

    def _pick(self, parts: list[Ranking]) -> Pick:
        standing, yardstick = joined(parts), yardstick_of(self.section)
        if not standing.leaders or len({part.beats_yardstick for part in parts}) > 1:
            standing = stand(standing.places, standing.lines, self.section)
        lines, first = standing.lines, standing.leaders[0]
        used = str(yardstick) if standing.beats_yardstick is False else first
        rivals = (n for n in self.section.choices if n not in standing.leaders or used != first)
        losses = {name: loss for name in rivals if (loss := _loss(lines, name, used)) > 0}
        worst = max(losses, key=losses.__getitem__, default=None)
        return Pick(standing, speedup(lines, first, yardstick), worst, losses.get(worst or "", 0))

    def _gap(self, name: str, sign: int, least: float) -> SpeedGap | None:
        """Find where a kernel and the fastest choice differ by a ratio of `least` or more.

        With a `sign` of 1 the kernel is the slower side, and with -1 the faster.
        """
        ran, wide = 0, []
        for label, (best, *tied) in self.section.leaders.items():
            if name in (line := self.section.latest[label]):
                ran += 1
                ratio = (line[name]["time_us"] / line[best]["time_us"]) ** sign
                if ratio >= least and name not in tied:
                    wide.append((line, best, ratio, line[name]["time_us"] - line[best]["time_us"]))
        if not wide:
            return None
        lines, rivals, ratios, losses = zip(*wide, strict=True)
        places = [place for own, _ in by_place(lines) for place in own]
        rival, time_at_stake_us = statistics.mode(rivals), abs(statistics.fmean(losses))
        spans = self._spans(places)
        return SpeedGap(
            name, spans, len(wide), ran, rival, geometric_mean(ratios), time_at_stake_us
        )

    def _spans(self, places: list[Place]) -> list[list[Place]]:
        """Group places into ranges, none of which takes in a size at which there is no gap."""
        if any(isinstance(place, str) for place in places):
            return [places]
        every = sorted({*places, *(place for own in self.rankings_by_line for place in own.places)})
        groups = itertools.groupby(every, set(places).__contains__)
        return [list(own) for has_gap, own in groups if has_gap]


def _agree(group: list[Ranking], standing: Ranking) -> bool:
    """Tell whether a ranking can share a pick with a group of them.

    Where the yardstick is faster than every kernel, it matters little which of them leads.
    """
    if group[0].beats_yardstick != standing.beats_yardstick:
        return False
    bare = [replace(part, lines=[]) for part in (*group, standing)]
    return standing.beats_yardstick is False or bool(joined(bare).leaders)


def _loss(lines: list[Line], name: str, other: str) -> float:
    both = (line for line in lines if name in line and other in line)
    return statistics.fmean(
        [line[name]["time_us"] - line[other]["time_us"] for line in both] or [0]
    )


def _driver(lines: list[Line], first: str, other: str) -> OutlierShape | None:
    pairs = [(line[other], line[first]) for line in lines if first in line and other in line]
    if first == other or len(pairs) < _FEWEST_FOR_A_MEAN:
        return None
    logs = [math.log(a["time_us"] / b["time_us"]) for a, b in pairs]
    usual = statistics.median(logs)
    *_, second, odd = sorted(range(len(logs)), key=lambda index: abs(logs[index] - usual))
    distance = logs[odd] - usual
    mean, without = statistics.fmean(logs), (sum(logs) - logs[odd]) / (len(logs) - 1)
    is_alone = abs(distance) >= max(_ODD, 2 * abs(logs[second] - usual))
    # A kernel that is only less far ahead than usual has lost nothing.
    if not is_alone or distance * logs[odd] <= 0:
        return None
    if abs(mean - without) < max(_LEAST_PULL, abs(mean) / 2):
        return None
    sign = 1 if distance > 0 else -1
    slow, fast = pairs[odd][::sign]
    return OutlierShape(slow, fast, len(logs), math.exp(sign * mean), math.exp(sign * without))
