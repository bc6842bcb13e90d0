"""What to use and what to avoid, with the most time at stake first."""

from collections.abc import Iterable

from narrowbench.reports.analysis.findings import SHORT_CONTEXT
from narrowbench.reports.analysis.recommendations import SLOW, Findings, Pick, SpeedGap
from narrowbench.reports.analysis.sections import Section
from narrowbench.reports.tables import caveats, figures
from narrowbench.reports.tables.findings import about_yardsticks, span, spans, versus
from narrowbench.reports.tables.table import Table, without_empty_columns
from narrowbench.reports.tables.traces import contrast

_MOST_TIED = 3


def use(findings: list[Findings], most_rows: int) -> Table:
    """Make the table of the kernels to use.

    To fit, the operations where the choice matters least get one row for all their shapes.
    """
    ordered = sorted((own for own in findings if own.picks), key=lambda own: -own.time_at_stake_us)
    picks = [own.picks for own in ordered]
    excess, merged = sum(map(len, picks)) - most_rows, 0
    for index in reversed(range(len(picks))):
        if excess > 0 and picks[index][1:]:
            excess, merged = excess - len(picks[index]) + 1, merged + 1
            picks[index] = [ordered[index].overall]
    rows = [
        [own.section.name * (not index), *pick_cells(pick, own.section)]
        for own, chosen in zip(ordered, picks, strict=True)
        for index, pick in enumerate(chosen)
    ]
    caption = "The right kernel with the lowest geometric mean time. Names joined by = are tied."
    if any(row[4] != "-" for row in rows):
        caption += " At stake is what the worst choice adds to a call, as a mean over the shapes."
    caption += about_yardsticks(ordered)
    if any(own.section.has_kv_cache for own in ordered):
        caption += f" A long decode has more than {SHORT_CONTEXT} tokens of context."
    if any("experts" in own.section.operation.axes for own in ordered):
        caption += (
            " These are times on the device, over every model that ran. For one model's flags, "
            "run narrowbench advise."
        )
    if merged:
        caption += f" To fit, {merged} operations have one row, though their leader changes."
    headers = ["Operation", "Cases", "Use", versus(findings), "At stake (µs)", "Worst choice"]
    return without_empty_columns(Table("Use", headers, rows, (3, 4), caption))


def pick_cells(pick: Pick, section: Section) -> list[str]:
    standing = pick.standing
    names = [marked(name, section) for name in standing.leaders]
    named = " = ".join(names[:_MOST_TIED]) + " = …" * (len(names) > _MOST_TIED)
    if standing.beats_yardstick is False and section.yardstick and not section.is_unquantised:
        named = f"{section.yardstick.name}, or to save memory {names[0]}"
    elif not any(name in line for line in standing.lines for name in _others(pick, section)):
        named += " (no rival)"
    return [
        span(standing.places, section),
        named,
        figures.ratio(pick.over_yardstick),
        figures.figure(pick.time_at_stake_us or None),
        figures.text(pick.worst),
    ]


def marked(name: str, section: Section) -> str:
    name_marks = f" {caveats.MARK}" if name in section.with_caveats else ""
    return name + name_marks + " (wrong on other cases)" * (name in section.wrong)


def _others(pick: Pick, section: Section) -> list[str]:
    return [name for name in section.choices if name != pick.standing.leaders[0]]


def avoid(findings: list[Findings]) -> Table:
    headers = ["Operation", "Avoid", "Cases", "Shapes", "Slower", "Than", "At stake (µs)"]
    caption = (
        f"Only the shapes on which a kernel takes at least {SLOW} times as long as the fastest. "
        "Than names the kernel that is most often the fastest there."
    )
    rows = _gap_rows((own.section, gap) for own in findings for gap in own.laggards)
    return Table("Avoid", headers, rows, (3, 4, 6), caption)


def headroom(findings: list[Findings]) -> Table:
    headers = ["Operation", "Shown by", "Cases", "Shapes", "Faster", "Than", "At stake (µs)"]
    caption = (
        "Where a kernel of this project's, or an emulation, beats every library. That shows what "
        "a library could gain, and is not advice."
    )
    rows = _gap_rows((own.section, gap) for own in findings for gap in own.headroom)
    return Table("Headroom", headers, rows, (3, 4, 6), caption)


def _gap_rows(gaps: Iterable[tuple[Section, SpeedGap]]) -> list[list[str]]:
    return [
        [
            section.name,
            gap.name,
            spans(gap.spans, section),
            f"{gap.shapes}/{gap.of_shapes}",
            figures.ratio(gap.ratio),
            gap.rival,
            figures.figure(gap.time_at_stake_us),
        ]
        for section, gap in sorted(gaps, key=lambda item: -item[1].time_at_stake_us)
    ]


def drivers(findings: list[Findings]) -> list[str]:
    found = [(own.section, driver) for own in findings for driver in own.drivers]
    return [
        f"{section.name}: {item.slow['column']} takes {figures.figure(item.slow['time_us'])} µs at "
        f"{item.slow['line']}, where {item.fast['column']} takes "
        f"{figures.figure(item.fast['time_us'])}. Over all {item.shapes} shapes its time is "
        f"{figures.ratio(item.mean)} the rival's, and without this one "
        f"{figures.ratio(item.mean_without)}. {contrast(item.slow, item.fast)}"
        for section, item in sorted(found, key=lambda pair: -pair[1].time_at_stake_us)
    ]


def unserved(findings: list[Findings]) -> list[str]:
    """Name, in one sentence or none, the sections in which no library's kernel has a time."""
    sections = [own.section for own in findings if not own.picks]
    names = figures.some([section.name for section in sections], 12)
    sentence = f"No library's kernel has a time for {names}."
    if any(any(section.measured.values()) for section in sections):
        sentence += " The tables show only other work, emulations or our own kernels there."
    return [sentence] * bool(sections)
