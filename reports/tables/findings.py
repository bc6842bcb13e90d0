"""The findings, as a table and as sentences."""

from narrowbench.reports.analysis.findings import Lead, Place, Ranking, crossovers, lead_of
from narrowbench.reports.analysis.recommendations import Findings
from narrowbench.reports.analysis.sections import Section
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.table import Table, without_empty_columns

_MOST_MODES = 4


def fastest(findings: list[Findings]) -> Table:
    found = [
        (own.section, not index, standing, lead_of(standing, own.section))
        for own in findings
        for index, standing in enumerate(own.rankings_by_line)
    ]
    rows = [
        [section.name * is_first, *_cells(standing, lead, section)]
        for section, is_first, standing, lead in found
    ]
    headers = [
        "Operation",
        "Cases",
        "Fastest",
        "Wins",
        "Lead",
        "Over",
        versus(findings),
        "Roofline",
    ]
    caption = _caption([standing for _, _, standing, _ in found], [lead for *_, lead in found])
    caption += about_yardsticks(findings)
    return without_empty_columns(Table("Fastest kernels", headers, rows, (3, 4, 6, 7), caption))


def crossings(findings: list[Findings]) -> list[str]:
    return [
        f"{own.section.name}: between {_axis(own.section)} = {item.last} and {item.first}, "
        f"{item.winner} overtakes {item.loser}."
        for own in findings
        for item in crossovers(own.rankings_by_line, own.section)
    ]


def versus(findings: list[Findings]) -> str:
    """Give the heading of the speedups over the yardstick."""
    names = (own.section.yardstick.name for own in findings if own.section.yardstick)
    return f"vs {' or '.join(dict.fromkeys(names))}"


def about_yardsticks(findings: list[Findings]) -> str:
    """Explain, for a caption, each yardstick that is the fastest of several kernels."""
    every = filter(None, (own.section.yardstick for own in findings))
    names = dict.fromkeys(yardstick.name for yardstick in every if yardstick.columns[1:])
    return "".join(f" {name} is the fastest {name} kernel on each shape." for name in names)


def span(places: list[Place], section: Section) -> str:
    if any(isinstance(place, str) for place in places):
        return figures.some(list(map(str, places)), _MOST_MODES)
    return f"{_axis(section)} = {_ends(places)}"


def spans(groups: list[list[Place]], section: Section) -> str:
    first, *others = groups
    return figures.some([span(first, section), *map(_ends, others)], _MOST_MODES)


def _ends(places: list[Place]) -> str:
    return f"{places[0]}{f' to {places[-1]}' * (len(places) > 1)}"


def _axis(section: Section) -> str:
    return section.operation.axes[0].upper()


def _cells(standing: Ranking, lead: Lead, section: Section) -> list[str]:
    has_rival = lead.runner_up or standing.leaders[1:]
    return [
        span(standing.places, section),
        " = ".join(standing.leaders),
        f"{lead.wins}/{len(standing.lines)}" if has_rival else "no rival",
        figures.ratio(lead.over_runner_up),
        figures.text(lead.runner_up),
        figures.ratio(lead.over_yardstick),
        figures.fraction(lead.of_roofline),
    ]


def _caption(ranked: list[Ranking], leads: list[Lead]) -> str:
    caption = "Figures are the first-named kernel's, as geometric means over the shapes."
    if any(standing.leaders[1:] for standing in ranked):
        caption += " Names joined by = differ by less than the noise, or with one round, 4%."
    if any((lead.over_runner_up or 1) < 1 for lead in leads):
        caption += " A lead under 1 is over a kernel that is faster, but did not run every shape."
    return caption
