"""The answer: which kernel is fastest where, by how much, and where that changes.

Only a section's choices are ranked here. Our own kernels and the emulations are not.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.analysis.comparison_rules import Outcome, between
from narrowbench.reports.analysis.sections import Section, geometric_mean, ran_apart

Line = dict[str, Row]  # The ok cells of one shape, by column.
Place = int | str  # A size along the first axis, or a mode.

# With more sizes than this, those between two powers of two are judged together.
_MOST_RANGES = 16
SHORT_CONTEXT = 2048


@dataclass(frozen=True)
class Ranking:
    """The fastest kernels on the shapes of one size or mode, or of several that agree.

    A size is one along the first axis.
    """

    places: list[Place]
    leaders: tuple[str, ...]
    beats_yardstick: bool | None
    lines: list[Line]


def place_of(line: Line) -> Place:
    row = next(iter(line.values()))
    if context := row["sizes"].get("context"):
        # Attention's phase and context decide more than its number of sequences.
        length = "short" if context <= SHORT_CONTEXT else "long"
        return "prefill" if row["sizes"].get("q") != 1 else f"{length} decode"
    place: Place = row["mode"] or next(iter(row["sizes"].values()), row["line"])
    return place


def by_place(lines: Iterable[Line]) -> list[tuple[list[Place], list[Line]]]:
    """Group lines by mode, or by their first size in rising order."""
    groups: dict[Place, list[Line]] = defaultdict(list)
    for line in lines:
        groups[place_of(line)].append(line)
    sizes = sorted(place for place in groups if isinstance(place, int))
    if len(sizes) < len(groups):
        return [([mode], own) for mode, own in groups.items()]
    bands = itertools.groupby(sizes, int.bit_length if len(sizes) > _MOST_RANGES else None)
    return [
        ([*band], [line for size in band for line in groups[size]])
        for band in (list(members) for _, members in bands)
    ]


def rankings_by_line(section: Section) -> list[Ranking]:
    groups = by_place(section.latest[line] for line in section.leaders)
    each = [stand(places, lines, section) for places, lines in groups]
    if any(isinstance(item.places[0], str) for item in each):
        return each
    alike = itertools.groupby(each, lambda item: (set(item.leaders), item.beats_yardstick))
    return [joined(list(same)) for _, same in alike]


def joined(parts: list[Ranking]) -> Ranking:
    """Join rankings into one, led by the kernels that lead in every part."""
    return Ranking(
        [place for part in parts for place in part.places],
        tuple(name for name in parts[0].leaders if all(name in part.leaders for part in parts)),
        parts[0].beats_yardstick,
        [line for part in parts for line in part.lines],
    )


def stand(places: list[Place], lines: list[Line], section: Section) -> Ranking:
    """Rank a section's choices on these lines.

    Only kernels that ran the same shapes are ranked, so that none wins by skipping one.
    """
    ran = {name: [name in line for line in lines] for name in section.choices}
    widest = max(ran.values(), key=sum)
    shared = list(itertools.compress(lines, widest))
    times = {name: mean(shared, name, "time_us") or 0 for name in ran if ran[name] == widest}
    first, *others = sorted(times, key=times.__getitem__)
    tied = [name for name in others if is_close(shared, first, name)]
    over = speedup(lines, first, yardstick_of(section))
    return Ranking(places, (first, *tied), None if over is None else over > 1, lines)


def is_close(lines: list[Line], first: str, other: str) -> bool:
    """Tell whether the first's lead could be noise. Both must have run every line."""
    is_apart = any(ran_apart(line[first], line[other]) for line in lines)
    times = _by_round(lines, first), _by_round(lines, other)
    return between(*times, is_apart=is_apart) is not Outcome.FASTER


def _by_round(lines: list[Line], name: str) -> list[float]:
    """Give each round's mean over the lines, centred on the mean of their times."""
    times = zip(*(line[name]["round_times"] for line in lines), strict=False)
    means = [geometric_mean(one_round) for one_round in times]
    shift = geometric_mean([line[name]["time_us"] for line in lines]) / statistics.median(means)
    return [shift * value for value in means]


def mean(lines: list[Line], name: str, value: str) -> float | None:
    values = [line[name][value] for line in lines if name in line and line[name][value]]
    return geometric_mean(values) if values else None


def speedup(lines: list[Line], name: str, other: str | None) -> float | None:
    ratios = [
        line[other]["time_us"] / line[name]["time_us"]
        for line in lines
        if other in line and name in line
    ]
    return geometric_mean(ratios) if ratios else None


@dataclass(frozen=True)
class Lead:
    """The figures of a ranking's first leader, as geometric means over its shapes."""

    wins: int
    runner_up: str | None
    over_runner_up: float | None
    over_yardstick: float | None
    of_roofline: float | None


@dataclass(frozen=True)
class Crossover:
    """A change of the faster kernel, between two sizes along the first axis."""

    last: int
    first: int
    winner: str
    loser: str


def lead_of(standing: Ranking, section: Section) -> Lead:
    lines, first = standing.lines, standing.leaders[0]
    others = [name for name in section.choices if name not in standing.leaders]
    leads = {name: lead for name in others if (lead := speedup(lines, first, name))}
    runner_up = min(leads, key=leads.__getitem__, default=None)
    return Lead(
        wins=sum(first in section.leaders[line[first]["line"]] for line in lines if first in line),
        runner_up=runner_up,
        over_runner_up=leads.get(runner_up or ""),
        over_yardstick=speedup(lines, first, yardstick_of(section)),
        of_roofline=mean(lines, first, "of_roofline"),
    )


def crossovers(ranked: list[Ranking], section: Section) -> Iterator[Crossover]:
    for before, after in itertools.pairwise(ranked):
        last, first = before.places[-1], after.places[0]
        if isinstance(last, str) or isinstance(first, str):
            continue
        old, new = before.leaders[0], after.leaders[0]
        # A kernel that ran on only one side has overtaken nothing.
        led, leads = speedup(before.lines, old, new), speedup(after.lines, new, old)
        if min(led or 0, leads or 0) > 1 and not set(before.leaders) & set(after.leaders):
            yield Crossover(last, first, new, old)
        if section.yardstick and {before.beats_yardstick, after.beats_yardstick} == {True, False}:
            name = section.yardstick.name
            yield Crossover(last, first, *((new, name) if after.beats_yardstick else (name, old)))


def yardstick_of(section: Section) -> str | None:
    return section.yardstick.column if section.yardstick else None
