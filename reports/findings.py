"""The answer: which kernel is fastest where, by how much, and where that changes."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from reports import figures, noise
from reports.collate import Row
from reports.sections import OWN, Section, geometric_mean
from reports.table import Table

Line = dict[str, Row]  # The ok cells of one shape, by column.
# With more values of M than this, those between two powers of two are judged together.
_MOST_RANGES = 16
_ONE_PROCESS_ERROR = 0.04


@dataclass(frozen=True)
class Standing:
    """Over the shapes of one M, or of one mode, or of several with the same leaders."""

    places: list[int | str]
    leaders: tuple[str, ...]
    beats_yardstick: bool | None
    lines: list[Line]


def findings(sections: list[Section]) -> tuple[Table, list[str]]:
    """Give the fastest kernels, and the crossovers."""
    ranked = [(section, _standings(section)) for section in sections]
    return _table(ranked), _crossovers(ranked)


def _table(ranked: list[tuple[Section, list[Standing]]]) -> Table:
    rows = []
    for section, standings in ranked:
        for index, standing in enumerate(standings):
            rows.append([section.name * (not index), *_describe(standing, section)])
    headers = ["Operation", "Cases", "Fastest", "Wins", "Lead", "Over", "vs BF16", "Roofline"]
    caption = "Figures are the first-named kernel's, as geometric means over the shapes."
    if any(" = " in row[2] for row in rows):
        caption += " Names joined by = differ by less than the noise, or with one round, 4%."
    if any(row[4].startswith("0") for row in rows):
        caption += " A lead under 1 is over a kernel that is faster, but did not run every shape."
    if any("(ours)" in row[2] for row in rows):
        caption += " Where our own kernel leads, Over names the best of the others."
    kept = [i for i in range(len(headers)) if any(row[i] != figures.ABSENT for row in rows)]
    numeric = [kept.index(i) for i in (3, 4, 6, 7) if i in kept]
    rows = [[row[i] for i in kept] for row in rows]
    return Table("Fastest kernels", [headers[i] for i in kept], rows, numeric, caption)


def _crossovers(ranked: list[tuple[Section, list[Standing]]]) -> list[str]:
    found = []
    for section, standings in ranked:
        for before, after in itertools.pairwise(standings):
            last, first = before.places[-1], after.places[0]
            if isinstance(last, str):
                continue
            where = f"{section.name}: between M = {last} and {first},"
            old, new = before.leaders[0], after.leaders[0]
            # A kernel that ran on only one side has overtaken nothing.
            led, leads = _speedup(before.lines, old, new), _speedup(after.lines, new, old)
            if min(led or 0, leads or 0) > 1 and not set(before.leaders) & set(after.leaders):
                found.append(f"{where} {new} overtakes {old}.")
            if {before.beats_yardstick, after.beats_yardstick} == {True, False}:
                ahead = (
                    f"{new} overtakes BF16" if after.beats_yardstick else f"BF16 overtakes {old}"
                )
                found.append(f"{where} {ahead}.")
    return found


def _standings(section: Section) -> list[Standing]:
    groups: dict[int | str, list[Line]] = defaultdict(list)
    for line, ranking in section.rankings.items():
        if ranking:
            rival = section.measured[line][ranking[0]]
            groups[rival["mode"] or rival["m"]].append(section.measured[line])
    ms = sorted(place for place in groups if isinstance(place, int))
    if len(ms) < len(groups):
        return [_stand([mode], lines, section) for mode, lines in groups.items()]
    bands = itertools.groupby(ms, int.bit_length if len(ms) > _MOST_RANGES else None)
    each = []
    for band in (list(members) for _, members in bands):
        each.append(_stand([*band], [line for m in band for line in groups[m]], section))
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
    speedup = _speedup(lines, first, section.bf16)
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


def _describe(standing: Standing, section: Section) -> list[str]:
    lines, first, places = standing.lines, standing.leaders[0], standing.places
    others = [name for name in section.contenders if name not in standing.leaders]
    if first.startswith(OWN):
        others = [name for name in others if not name.startswith(OWN)]
    leads = {name: lead for name in others if (lead := _speedup(lines, first, name))}
    runner_up = min(leads, key=leads.__getitem__, default=None)
    wins = sum(first in section.leaders[line[first]["line"]] for line in lines if first in line)
    span = f"M = {places[0]}{f' to {places[-1]}' * (len(places) > 1)}"
    return [
        places[0] if isinstance(places[0], str) else span,
        " = ".join(name + " (ours)" * name.startswith(OWN) for name in standing.leaders),
        f"{wins}/{len(lines)}" if runner_up or standing.leaders[1:] else "no rival",
        figures.ratio(leads.get(runner_up or "")),
        figures.text(runner_up),
        figures.ratio(_speedup(lines, first, section.bf16)),
        figures.fraction(_mean(lines, first, "of_roofline")),
    ]
