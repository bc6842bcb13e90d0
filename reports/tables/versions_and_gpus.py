"""The tables across library versions, and across GPU models."""

import pandas as pd

from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.collate import as_ranked
from narrowbench.reports.analysis.sections import SETTING, Section, geometric_mean
from narrowbench.reports.analysis.versions_and_gpus import OnGpu, across_gpus, upgrades
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.table import Table


def versions(sections: list[Section]) -> Table:
    rows = []
    for section in sections:
        for upgrade in upgrades(section):
            speedups = upgrade.speedups
            ends = [str(speedups.idxmin()), str(speedups.idxmax())]
            extremes = [f"{figures.ratio(speedups[end])} at {end}" for end in ends]
            mean = f"{figures.ratio(geometric_mean(speedups))} ({len(speedups)})"
            rows.append([section.name, upgrade.impl, upgrade.old, upgrade.new, mean, *extremes])
    headers = ["Operation", "Implementation", "From", "To", "Speedup", "Worst", "Best"]
    caption = "A geometric mean over the shapes that both ran, in the latest run of each."
    if any(section.cells["run"].nunique() > 1 for section in sections):
        caption += f" Separate runs may differ by {noise.APART:.1%} with no change in the kernel."
    return Table("Across versions", headers, rows, [4], caption)


def gpus(frame: pd.DataFrame) -> Table:
    if frame["gpu"].nunique() < 2:
        return Table("", [], [])
    frame = as_ranked(frame)
    timed = frame[(frame["role"] != "ceiling") & frame["time_us"].notna()]
    models = list(timed["gpu"].unique())
    has_methods = len(timed[SETTING[1:]].drop_duplicates()) > 1
    rows = []
    for item in across_gpus(timed):
        first = item.first
        method = f" ({', '.join(first[name] for name in SETTING[1:])})" * has_methods
        names = f"{first['op']} {first['variant']}{method}", first["impl"], first["env"]
        rows.append([*names, str(item.cases), *(_cell(item.by_gpu.get(gpu)) for gpu in models)])
    caption = (
        "The time, the speedup over the first GPU, and the fraction of each GPU's own roofline. "
        "They are geometric means over the cases that ran on each with the same inputs, in its "
        "latest run."
    )
    headers = ["Operation", "Implementation", "Environment", "Cases", *models]
    return Table("Across GPUs", headers, rows, range(3, len(headers)), caption)


def _cell(found: OnGpu | None) -> str:
    if found is None:
        return figures.ABSENT
    roofline = f", {figures.fraction(found.of_roofline)} of roofline" if found.of_roofline else ""
    return f"{figures.figure(found.time_us)} µs ({figures.ratio(found.speedup)}){roofline}"
