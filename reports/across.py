"""One implementation across library versions, and across GPU models."""

import itertools
import re
from collections import defaultdict

import pandas as pd

from reports import figures
from reports.sections import SETTING, Section, geometric_mean
from reports.table import Table

_CASE = ["case", "op_revision", "input_digest"]


def versions(sections: list[Section]) -> Table:
    rows = []
    for section in sections:
        columns = section.cells[["impl", "vendor", "env", "column"]].drop_duplicates()
        pins: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for impl, vendor, env, column in columns.itertuples(index=False):
            if column in section.contenders:
                pins[impl, vendor][env] = column  # The latest run's.
        for (impl, _), by_env in pins.items():
            for old, new in itertools.pairwise(sorted(by_env, key=_in_version_order)):
                speedups = (section.times[by_env[old]] / section.times[by_env[new]]).dropna()
                if len(speedups):
                    ends = [str(speedups.idxmin()), str(speedups.idxmax())]
                    extremes = [f"{figures.ratio(speedups[end])} at {end}" for end in ends]
                    mean = f"{figures.ratio(geometric_mean(speedups))} ({len(speedups)})"
                    rows.append([section.name, impl, old, new, mean, *extremes])
    headers = ["Operation", "Implementation", "From", "To", "Speedup", "Worst", "Best"]
    caption = "A geometric mean over the shapes that both ran, in the latest run of each."
    return Table("Across versions", headers, rows, [4], caption)


def _in_version_order(env: str) -> list[tuple[int, str]]:
    return [(len(part) * part.isdigit(), part) for part in re.findall(r"\d+|\D+", env)]


def gpus(frame: pd.DataFrame) -> Table:
    if frame["gpu"].nunique() < 2:
        return Table("", [], [])
    timed = frame[(frame["role"] != "ceiling") & frame["time_us"].notna()]
    models = list(timed["gpu"].unique())
    keys = ["op", "variant", "impl", "env", *SETTING[1:]]
    has_methods = len(timed[SETTING[1:]].drop_duplicates()) > 1
    rows = []
    for _, group in timed.groupby(keys, sort=False):
        # The frame is in the order of the runs.
        latest = group.drop_duplicates(["gpu", *_CASE], keep="last")
        times, fractions = (
            latest.pivot(index=_CASE, columns="gpu", values=value)
            for value in ("time_us", "of_roofline")
        )
        shared = times.dropna().index
        if times.shape[1] < 2 or shared.empty:
            continue
        first, base = group.iloc[0], next(model for model in models if model in times)
        cells = [
            f"{figures.figure(geometric_mean(times[model][shared]))} µs "
            f"({figures.ratio(geometric_mean((times[base] / times[model])[shared]))})"
            + _roofline(fractions[model][shared])
            if model in times
            else figures.ABSENT
            for model in models
        ]
        method = f" ({', '.join(first[SETTING[1:]])})" * has_methods
        name = f"{first['op']} {first['variant']}{method}"
        rows.append([name, first["impl"], first["env"], str(len(shared)), *cells])
    caption = (
        "The time, the speedup over the first GPU, and the fraction of each GPU's own roofline. "
        "They are geometric means over the cases that ran on each with the same inputs, in its "
        "latest run."
    )
    headers = ["Operation", "Implementation", "Environment", "Cases", *models]
    return Table("Across GPUs", headers, rows, range(3, len(headers)), caption)


def _roofline(fractions: "pd.Series[float]") -> str:
    return (
        f", {figures.fraction(geometric_mean(fractions))} of roofline"
        if fractions.notna().all()
        else ""
    )
