"""Which plots a report has. matplotlib is imported only when one is drawn."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import pandas as pd

from narrowbench.reports.analysis.sections import Section
from narrowbench.reports.compare.trends import trends
from narrowbench.reports.compare.upgrades import History
from narrowbench.reports.plots.styles import styles_of

FOLDER = "plots"
_TITLES = {
    "tflops": "TFLOPS against {axis}",
    "roofline": "Roofline",
    "bandwidth": "Bandwidth against the copy rate",
    "error": "Speed against error",
}
_KINDS = {"flops": ["tflops", "roofline", "error"], "bytes": ["bandwidth", "error"]}
# Drawing takes about half a second for each, and nobody looks through more.
_MOST_SECTIONS = 24


@dataclass(frozen=True, eq=False)
class Plot:
    title: str
    file: str
    function: str  # Of `drawing`. It takes the title, and then the arguments.
    arguments: tuple[Any, ...]

    @functools.cached_property
    def svg(self) -> str:
        from narrowbench.reports.plots import drawing

        return str(getattr(drawing, self.function)(self.title, *self.arguments))


def version_plots(frame: pd.DataFrame, histories: list[History]) -> list[list[Plot]]:
    """For each history, one plot or none. A table says all there is about two versions."""
    found: list[list[Plot]] = []
    for index, history in enumerate(histories):
        lines = trends(history) if len(history.sides) > 2 else []
        versions = [side.envs[0].name.removeprefix(f"{history.vendor}-") for side in history.sides]
        title, file = f"Across versions: {history.vendor}", f"versions-{index + 1}.svg"
        plot = Plot(title, file, "draw_versions", (lines, versions, styles_of(frame)))
        found.append([plot] * bool(lines))
    return found


def plots_of(frame: pd.DataFrame, sections: list[Section]) -> list[list[Plot]]:
    """For each section."""
    ceilings = frame[frame["time_us"].notna() & (frame["role"] == "ceiling")]
    styles, found = styles_of(frame), []
    for index, section in enumerate(sections):
        kinds = _KINDS[section.operation.rate]
        columns = {name for line in section.measured.values() for name in line}
        has_points = len(columns) > 1 or section.cells["mode"].nunique() > 1
        has_points &= bool(
            section.cells["format_error"][section.cells["role"] == "contender"].notna().any()
        )
        if index >= _MOST_SECTIONS or section.is_huge or not columns & set(section.contenders):
            kinds = []
        stem = f"{index + 1}-{re.sub('[^a-z0-9]+', '-', section.first['op'])[:40]}"
        axis = section.operation.axes[0].upper()
        found.append(
            [
                Plot(
                    f"{_TITLES[kind].format(axis=axis)}: {section.name}",
                    f"{stem}-{kind}.svg",
                    "draw",
                    (kind, section, styles, ceilings),
                )
                for kind in kinds
                if has_points or kind != "error"
            ]
        )
    return found
