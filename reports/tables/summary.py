"""The short form of a report: what a reader must not miss."""

from collections import Counter
from dataclasses import replace
from typing import Any

import pandas as pd

from narrowbench.harness.records.text import counted
from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.baselines import choose_baselines
from narrowbench.reports.analysis.collate import records
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.analysis.sections import SETTING
from narrowbench.reports.results.load import NOT_REACHED, Results
from narrowbench.reports.tables import outcomes
from narrowbench.reports.tables.findings import fastest
from narrowbench.reports.tables.known_faults import later_faults, meaning, shown_reason
from narrowbench.reports.tables.provenance import lock_warnings, moving_warnings
from narrowbench.reports.tables.speed import overview
from narrowbench.reports.tables.table import Table

_OF_A_FAULT = ["op", "impl", "env", "shape", "fields", "status", "reason", "library", "probe"]


def summary_tables(report: Report) -> list[Table]:
    tables = [
        replace(
            overview(section, choose_baselines(section, report.baselines)[:1]), title=section.title
        )
        for section in report.sections
    ]
    tables += [outcomes.by_reason(report.frame), fastest(report.findings)]
    return [table for table in tables if table.rows]


def tally(frame: pd.DataFrame) -> str:
    counts = Counter(frame["status"])
    each = ", ".join(f"{n} {status}" for status, n in counts.most_common())
    return f"{counted(len(frame), 'cell')}: {each}."


def warnings(results: Results, frame: pd.DataFrame) -> list[str]:
    return [
        *alarms(results, frame),
        *about_rounds(results, frame),
        *cautions(frame),
        *lock_warnings(results),
    ]


def alarms(results: Results, frame: pd.DataFrame) -> list[str]:
    """What must be read before any figure."""
    found = []
    if any(run.device == "cpu" for run in results.runs.values()):
        found.append("CPU run: times taken on a CPU say nothing about GPU kernels.")
    wrong = frame.loc[frame["status"] == "wrong", _OF_A_FAULT]
    mixed = [op for op in wrong["op"].unique() if _formats(frame["fields"][frame["op"] == op])[1:]]
    for _, rows in wrong.groupby(["op", "impl", "env"], sort=False):
        (first,) = records(rows.head(1))
        # One name can stand for a right kernel in one format and a wrong one in another.
        formats = f" ({', '.join(_formats(rows['fields']))})" * (first["op"] in mixed)
        sentences = [
            f"{first['impl']} in {first['env']} gave wrong results in {len(rows)} of its "
            f"{first['op']} cases{formats}, which have no time.",
            meaning(first) if rows["probe"].nunique(dropna=False) == 1 else None,
            f"At {first['shape']}, {shown_reason(first)}",
        ]
        found.append(" ".join(filter(None, sentences)))
    found += later_faults(results.measurements)
    if unreached := sum(row.reason == NOT_REACHED for row in results.measurements):
        missing = counted(unreached, "planned measurement was", "planned measurements were")
        found.append(f"The run stopped early: {missing} not made.")
    return [*found, *condition_warnings(frame), *moving_warnings(results), *results.warnings]


def _formats(fields: "pd.Series[Any]") -> list[str]:
    variants = map(dict, fields.unique())
    return [*dict.fromkeys(str(own.get("format", own.get("dtype"))) for own in variants)]


def cautions(frame: pd.DataFrame) -> list[str]:
    found = []
    if any(dict(fields).get("ep_size", 1) != 1 for fields in frame["fields"].unique()):
        found.append("With an ep_size above 1, a time leaves out the communication between GPUs.")
    for name in SETTING:
        if len(values := frame[name].unique()) > 1:
            found.append(f"Rows that differ in {name} are not compared: {', '.join(values)}.")
    names = [*SETTING, "suite", "op", "case", "env", "impl", "input_digest", "op_revision"]
    cells = frame.loc[(frame["role"] != "ceiling") & frame["time_us"].notna(), [*names, "run"]]
    work = cells.groupby([*SETTING, "op", "case"], sort=False)
    for name in ("input_digest", "op_revision"):
        if count := (work[name].nunique() > 1).sum():
            found.append(
                f"Rows that differ in {name} are not compared, in {counted(count, 'case')}."
            )
    if cells["run"].nunique() < 2:
        return found
    if count := cells.duplicated(names[:-2]).sum():
        again = counted(count, "cell was", "cells were")
        found.append(f"{again} measured again in a later run. Only the latest is ranked.")
    if (work["run"].nunique() > 1).any():
        found.append(
            "Some rivals ran in separate runs. Between those, a lead under "
            f"{noise.APART:.1%} counts as a tie."
        )
    return found


def about_rounds(results: Results, frame: pd.DataFrame) -> list[str]:
    """`advise` deals out its own rounds, so there one round is no lack, and more are no noise."""
    found, races = [], [name for name, run in results.runs.items() if run.question]
    is_race, is_ok = frame["run"].isin(races), frame["status"] == "ok"
    if (is_ok & ~is_race & (frame["rounds"] == 1)).any():
        found.append("One round gives no interval, so a small lead may be noise. Use --rounds 3.")
    planned = sum(len(run.plan) for run in results.runs.values())
    if extra := [row for row in results.measurements[planned:] if row.run not in races]:
        cells, most = {(row.run, row.key[:-1]) for row in extra}, max(row.round for row in extra)
        found.append(f"{counted(len(cells), 'noisy cell')} got extra rounds, up to {most} in all.")
    if len(rounds := frame.loc[is_ok & is_race, "rounds"].unique()) > 1:
        found.append(f"Backends that could win got up to {max(rounds)} rounds, and the rest fewer.")
    return found


def condition_warnings(frame: pd.DataFrame) -> list[str]:
    """Signs that the GPU was not quiet and steady."""
    found = outcomes.ceiling_warnings(frame)
    for env, count in Counter(frame[frame["other_processes"] > 0]["env"]).items():
        found.append(f"Another process was on the GPU during {counted(count, 'cell')} of {env}.")
    return found
