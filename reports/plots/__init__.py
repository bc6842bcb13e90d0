"""Which plots a report has. matplotlib is imported only when one is drawn."""

import functools
import re
from dataclasses import dataclass

import pandas as pd

from narrowbench.reports.analysis.sections import Section
from narrowbench.reports.plots.styles import Style, styles_of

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
    kind: str
    file: str
    section: Section
    styles: dict[str, Style]
    ceilings: pd.DataFrame

    @property
    def title(self) -> str:
        kind = _TITLES[self.kind].format(axis=self.section.operation.axes[0].upper())
        return f"{kind}: {self.section.name}"

    @functools.cached_property
    def svg(self) -> str:
        from narrowbench.reports.plots.drawing import draw

        return draw(self.kind, self.title, self.section, self.styles, self.ceilings)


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
        found.append(
            [
                Plot(kind, f"{stem}-{kind}.svg", section, styles, ceilings)
                for kind in kinds
                if has_points or kind != "error"
            ]
        )
    return found
