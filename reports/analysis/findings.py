"""The answer: which kernel is fastest where, by how much, and where that changes."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.analysis.sections import OWN, Section, geometric_mean

Line = dict[str, Row]  # The ok cells of one shape, by column.


# With more sizes than this, those between two powers of two are judged together.
_MOST_RANGES = 16


_ONE_PROCESS_ERROR = 0.04


@dataclass(frozen=True)
class Standing:
    """Over the shapes of one size along the first axis, or of one mode, or several that agree."""

    places: list[int | str]
    leaders: tuple[str, ...]
    beats_yardstick: bool | None
    lines: list[Line]


def standings(section: Section) -> list[Standing]:
    groups: dict[int | str, list[Line]] = defaultdict(list)
    for line, ranking in section.rankings.items():
        if ranking:
            rival = section.measured[line][ranking[0]]
            groups[rival["mode"] or next(iter(rival["sizes"].values()), line)].append(
                section.measured[line]
            )
    sizes = sorted(place for place in groups if isinstance(place, int))
    if len(sizes) < len(groups):
        return [_stand([mode], lines, section) for mode, lines in groups.items()]
    bands = itertools.groupby(sizes, int.bit_length if len(sizes) > _MOST_RANGES else None)
    each = []
    for band in (list(members) for _, members in bands):
        each.append(_stand([*band], [line for size in band for line in groups[size]], section))
    merged = []
    for _, same in itertools.groupby(each, lambda item: (set(item.leaders), item.beats_yardstick)):
        parts = list(same)
        places = [place for part in parts for place in part.places]
        lines = [line for part in parts for line in part.lines]
        merged.append(Standing(places, parts[0].leaders, parts[0].beats_yardstick, lines))
    return merged


def _stand(places: list[int | str], lines: list[Line], section: Section) -> Standing:
    """Only kernels that ran the same shapes are ranked, so that none wins by skipping one."""
    ran = {name: [name in line for line in lines] for name in section.contenders}
    widest = max(ran.values(), key=sum)
    shared = list(itertools.compress(lines, widest))
    rounds = {name: _by_round(shared, name) for name in ran if ran[name] == widest}
    first, *others = sorted(rounds, key=lambda name: _mean(shared, name, "time_us") or 0)
    tied = [name for name in others if _is_close(rounds[first], rounds[name])]
    speedup = _speedup(lines, first, _yardstick(section))
    return Standing(places, (first, *tied), None if speedup is None else speedup > 1, lines)


def _is_close(first: list[float], other: list[float]) -> bool:
    if len(first) == len(other) == 1:
        return other[0] / first[0] < 1 + _ONE_PROCESS_ERROR
    return noise.is_tie(first, other)


def _by_round(lines: list[Line], name: str) -> list[float]:
    times = zip(*(line[name]["round_times"] for line in lines), strict=False)
    return [geometric_mean(one_round) for one_round in times]


def _mean(lines: list[Line], name: str, value: str) -> float | None:
    values = [line[name][value] for line in lines if name in line and line[name][value]]
    return geometric_mean(values) if values else None


def _speedup(lines: list[Line], name: str, other: str | None) -> float | None:
    both = [line for line in lines if name in line and other in line]
    ratios = [line[str(other)]["time_us"] / line[name]["time_us"] for line in both]
    return geometric_mean(ratios) if ratios else None


@dataclass(frozen=True)
class Lead:
    """The figures of a standing's first leader, as geometric means over its shapes."""

    wins: int
    runner_up: str | None
    over_runner_up: float | None
    over_yardstick: float | None
    of_roofline: float | None


@dataclass(frozen=True)
class Crossover:
    """Between two sizes along the first axis."""

    last: int
    first: int
    winner: str
    loser: str


def lead_of(standing: Standing, section: Section) -> Lead:
    lines, first = standing.lines, standing.leaders[0]
    others = [name for name in section.contenders if name not in standing.leaders]
    if first.startswith(OWN):
        others = [name for name in others if not name.startswith(OWN)]
    leads = {name: lead for name in others if (lead := _speedup(lines, first, name))}
    runner_up = min(leads, key=leads.__getitem__, default=None)
    return Lead(
        wins=sum(first in section.leaders[line[first]["line"]] for line in lines if first in line),
        runner_up=runner_up,
        over_runner_up=leads.get(runner_up or ""),
        over_yardstick=_speedup(lines, first, _yardstick(section)),
        of_roofline=_mean(lines, first, "of_roofline"),
    )


def crossovers(ranked: list[Standing], section: Section) -> Iterator[Crossover]:
    for before, after in itertools.pairwise(ranked):
        last, first = before.places[-1], after.places[0]
        if isinstance(last, str) or isinstance(first, str):
            continue
        old, new = before.leaders[0], after.leaders[0]
        # A kernel that ran on only one side has overtaken nothing.
        led, leads = _speedup(before.lines, old, new), _speedup(after.lines, new, old)
        if min(led or 0, leads or 0) > 1 and not set(before.leaders) & set(after.leaders):
            yield Crossover(last, first, new, old)
        if section.yardstick and {before.beats_yardstick, after.beats_yardstick} == {True, False}:
            name = section.yardstick.name
            yield Crossover(last, first, *((new, name) if after.beats_yardstick else (name, old)))


def _yardstick(section: Section) -> str | None:
    return section.yardstick.column if section.yardstick else None
