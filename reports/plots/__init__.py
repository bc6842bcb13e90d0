"""Which plots a report has. matplotlib is imported only when one is drawn."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from narrowbench.reports.analysis.cache_formats import format_costs
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.analysis.sections import Section
from narrowbench.reports.compare.trends import trends
from narrowbench.reports.compare.upgrades import History
from narrowbench.reports.plots import points

FOLDER = "plots"
_WINNERS, _FORMATS = "winners", "formats"
# Drawing takes about a third of a second for each, and nobody looks through more.
_MOST_SECTIONS = 40
# A table says all there is about fewer.
_FEWEST_POINTS = 4


@dataclass(frozen=True, eq=False)
class Plot:
    title: str
    file: str
    kind: str  # Names a function in `drawing`, which takes a figure and then the arguments.
    arguments: tuple[Any, ...]
    section: int | None = None  # Its place in the report.

    @functools.cached_property
    def svg(self) -> str:
        from narrowbench.reports.plots import drawing

        return drawing.draw(self.title, self.kind, self.arguments)


def version_plots(histories: list[History]) -> list[list[Plot]]:
    """Give one plot or none for each history. A table says all there is about two versions."""
    found: list[list[Plot]] = []
    for index, history in enumerate(histories):
        lines = trends(history) if len(history.sides) > 2 else []
        versions = [side.envs[0].name.removeprefix(f"{history.vendor}-") for side in history.sides]
        title, file = f"Across versions: {history.vendor}", f"versions-{index + 1}.svg"
        found.append([Plot(title, file, "versions", (lines, versions))] * bool(lines))
    return found


def plots_of(report: Report) -> list[list[Plot]]:
    """Give the plots of each section."""
    found = [
        list(_plots(section, index, report.baselines))
        if index < _MOST_SECTIONS and not section.is_huge and len(section.lines) > 1
        else []
        for index, section in enumerate(report.sections)
    ]
    for costs in format_costs(report.sections):
        title, file = "What does each cache format cost?", f"{costs.section + 1}-formats.svg"
        found[costs.section].insert(0, Plot(title, file, _FORMATS, (costs,), costs.section))
    return found


def leading_plot(sections: list[Section], plots: list[list[Plot]]) -> list[Plot]:
    """Pick the summary's plot: a map or the cache formats, from the section with most choices."""
    ordered = sorted(zip(sections, plots, strict=True), key=lambda pair: -pair[0].breadth)
    return [plot for _, own in ordered for plot in own if plot.kind in (_WINNERS, _FORMATS)][:1]


def _plots(section: Section, index: int, baselines: list[str]) -> Iterator[Plot]:
    stem = f"{index + 1}-{re.sub('[^a-z0-9]+', '-', section.first['op'])[:40]}"

    def plot(question: str, name: str, kind: str, *arguments: Any) -> Plot:
        return Plot(f"{question} {section.name}", f"{stem}-{name}.svg", kind, arguments, index)

    winners = points.winner_map(section)
    if sum(bool(item.lead) for row in winners.values() for item in row.values()) >= _FEWEST_POINTS:
        axis = section.operation.axes[0].upper()
        yield plot("Which kernel is fastest?", _WINNERS, _WINNERS, winners, axis)
    if section.has_kv_cache:  # Its steps differ in their contexts too, so they lie on no curve.
        return
    if default := points.default_of(section, baselines):
        speeds = points.speeds(section, default)
        if speeds.curves[1:] and speeds.points >= _FEWEST_POINTS:
            yield plot("How fast beside the default?", "speed", "curves", speeds)
    if (rooflines := points.rooflines(section)).points >= _FEWEST_POINTS:
        yield plot("How near the roofline?", "roofline", "curves", rooflines)
