"""The short form of a report: what a reader must not miss."""

from collections import Counter
from dataclasses import replace

import pandas as pd

from reports import outcomes
from reports.baselines import choose_baselines
from reports.comparison import overview
from reports.load import NOT_REACHED, Results
from reports.provenance import lock_warnings
from reports.sections import SETTING, split_sections
from reports.table import Table


def summary_tables(frame: pd.DataFrame, baselines: list[str]) -> list[Table]:
    tables = [
        replace(overview(section, choose_baselines(section, baselines)[:1]), title=section.title)
        for section in split_sections(frame)
    ]
    tables.append(outcomes.not_run(frame))
    return [table for table in tables if table.rows]


def tally(frame: pd.DataFrame) -> str:
    counts = Counter(frame["status"])
    return (
        f"{len(frame)} cells: {', '.join(f'{n} {status}' for status, n in counts.most_common())}."
    )


def warnings(results: Results, frame: pd.DataFrame) -> list[str]:
    found = []
    if any(run.device == "cpu" for run in results.runs.values()):
        found.append("CPU run: times taken on a CPU say nothing about GPU kernels.")
    wrong = frame[frame["status"] == "wrong"]
    for (impl, env), count in Counter(zip(wrong["impl"], wrong["env"], strict=True)).items():
        found.append(f"{impl} in {env} gave wrong results in {count} of its cases.")
    if unreached := sum(row.reason == NOT_REACHED for row in results.measurements):
        found.append(f"The run stopped early: {unreached} planned measurements were not made.")
    if ((frame["rounds"] == 1) & (frame["status"] == "ok")).any():
        found.append("One round gives no interval, so a small lead may be noise. Use --rounds 3.")
    for name in SETTING:
        if len(values := frame[name].unique()) > 1:
            found.append(f"Rows that differ in {name} are not compared: {', '.join(values)}.")
    return [*found, *condition_warnings(frame), *lock_warnings(results), *results.warnings]


def condition_warnings(frame: pd.DataFrame) -> list[str]:
    """Signs that the GPU was not quiet and steady."""
    found = outcomes.ceiling_warnings(frame)
    for env, count in Counter(frame[frame["other_processes"] > 0]["env"]).items():
        found.append(f"Another process was on the GPU during {count} cells of {env}.")
    return found
