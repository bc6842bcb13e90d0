"""The findings, as a table and as sentences."""

from narrowbench.reports.analysis.findings import Lead, Standing, crossovers, lead_of, standings
from narrowbench.reports.analysis.sections import OWN, Section
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.table import Table

Ranked = list[tuple[Section, list[Standing]]]


def findings(sections: list[Section]) -> tuple[Table, list[str]]:
    """Give the fastest kernels, and the crossovers."""
    ranked = [(section, standings(section)) for section in sections]
    sentences = [
        f"{section.name}: between {_axis(section)} = {item.last} and {item.first}, "
        f"{item.winner} overtakes {item.loser}."
        for section, own in ranked
        for item in crossovers(own, section)
    ]
    return _table(ranked), sentences


def _axis(section: Section) -> str:
    return section.operation.axes[0].upper()


def _table(ranked: Ranked) -> Table:
    found = [
        (section, not index, standing, lead_of(standing, section))
        for section, own in ranked
        for index, standing in enumerate(own)
    ]
    leads = [lead for *_, lead in found]
    rows = [
        [section.name * is_first, *_cells(standing, lead, section)]
        for section, is_first, standing, lead in found
    ]
    yardsticks = dict.fromkeys(s.yardstick.name for s, _ in ranked if s.yardstick)
    has_rivals = any(lead.runner_up for lead in leads)
    is_shown = {
        **dict.fromkeys(["Operation", "Cases", "Fastest", "Wins"], True),
        **dict.fromkeys(["Lead", "Over"], has_rivals),
        f"vs {' or '.join(yardsticks)}": any(lead.over_yardstick for lead in leads),
        "Roofline": any(lead.of_roofline for lead in leads),
    }
    kept = [index for index, shown in enumerate(is_shown.values()) if shown]
    return Table(
        "Fastest kernels",
        [header for header, shown in is_shown.items() if shown],
        [[row[index] for index in kept] for row in rows],
        [kept.index(index) for index in (3, 4, 6, 7) if index in kept],
        _caption([standing for _, _, standing, _ in found], leads),
    )


def _cells(standing: Standing, lead: Lead, section: Section) -> list[str]:
    places = standing.places
    span = f"{_axis(section)} = {places[0]}{f' to {places[-1]}' * (len(places) > 1)}"
    has_rival = lead.runner_up or standing.leaders[1:]
    return [
        places[0] if isinstance(places[0], str) else span,
        " = ".join(name + " (ours)" * name.startswith(OWN) for name in standing.leaders),
        f"{lead.wins}/{len(standing.lines)}" if has_rival else "no rival",
        figures.ratio(lead.over_runner_up),
        figures.text(lead.runner_up),
        figures.ratio(lead.over_yardstick),
        figures.fraction(lead.of_roofline),
    ]


def _caption(ranked: list[Standing], leads: list[Lead]) -> str:
    caption = "Figures are the first-named kernel's, as geometric means over the shapes."
    if any(standing.leaders[1:] for standing in ranked):
        caption += " Names joined by = differ by less than the noise, or with one round, 4%."
    if any((lead.over_runner_up or 1) < 1 for lead in leads):
        caption += " A lead under 1 is over a kernel that is faster, but did not run every shape."
    if any(name.startswith(OWN) for standing in ranked for name in standing.leaders):
        caption += " Where our own kernel leads, Over names the best of the others."
    return caption
