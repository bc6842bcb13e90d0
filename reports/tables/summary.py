"""The short form of a report: what a reader must not miss."""

import textwrap
from collections import Counter, defaultdict

import pandas as pd

from narrowbench.harness.records.operations.servers import SUITE
from narrowbench.harness.records.reasons import NOT_REACHED, OF_THE_HOST
from narrowbench.harness.records.results import FAILURES
from narrowbench.harness.records.text import counted, slow_lines
from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.collate import UNRANKED, Row, records
from narrowbench.reports.analysis.sections import SETTING
from narrowbench.reports.results.load import Results
from narrowbench.reports.tables import caveats, figures, outcomes, provenance
from narrowbench.reports.tables.provenance import lock_warnings, moving_warnings

_LONGEST_REASON, _MOST_NAMED = 240, 6
_VERBS = {"wrong": "is wrong", "error": "fails", "timeout": "times out", UNRANKED: "is not ranked"}


def tally(frame: pd.DataFrame) -> str:
    """Count the cells by status, but for the ceilings and the kernels of other GPUs."""
    own = frame[~outcomes.is_for_other_gpus(frame) & (frame["role"] != "ceiling")]
    counts = {status: f"{n} {status}" for status, n in Counter(own["status"]).most_common()}
    if marked := own["caveat"].count():
        counts["ok"] += f" ({marked} with a caveat)"
    each = ", ".join(counts.values())
    return f"{counted(len(own), 'cell')}{': ' if each else ''}{each}."


def faults(frame: pd.DataFrame) -> list[str]:
    """Give one line for each kernel that failed, unless a caveat explains that."""
    groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in outcomes.without_time(frame):
        is_explained = row["cause"] == NOT_REACHED or (row["status"] == "wrong" and row["caveats"])
        if row["status"] in (*FAILURES, UNRANKED) and not is_explained:
            groups[row["status"], row["impl"], row["env"], row["op"]].append(row)
    lines = []
    for (status, impl, env, op), rows in sorted(groups.items(), key=lambda x: x[0][0] != "wrong"):
        cases, cause = counted(outcomes.cell_count(rows), f"{op} case"), rows[0]["cause"]
        reason = str(cause.finding) if cause else "no reason is stored"
        reason = textwrap.shorten(reason, _LONGEST_REASON).rstrip(".")
        blame = f" {cause.blame}" if cause and cause.blame else ""
        lines.append(f"{impl} in {env} {_VERBS[status]} in {cases}: {reason}.{blame}")
    return lines


def caveat_lines(frame: pd.DataFrame) -> list[str]:
    columns = ["caveats", "caveats_passed", "needs_compat", "lacked_kernel"]
    has_any = frame[columns].astype(bool).any(axis=1)
    return caveats.lines(records(frame.loc[has_any, caveats.COLUMNS].drop_duplicates()))


def not_measured(results: Results, frame: pd.DataFrame) -> list[str]:
    """Name the kernels that a reader may miss, in a line for each cause."""
    found, rows = [], outcomes.without_time(frame)
    for code in OF_THE_HOST:
        if own := [row for row in rows if row["cause"] and row["cause"].code == code]:
            cells, impls = counted(outcomes.cell_count(own), "cell"), outcomes.named_in(own, "impl")
            found.append(f"Not measured: {cells} of {impls}. Each {own[0]['cause']}.")
    refused = (row for row in rows if row["status"] == "unsupported")
    has_table = ((frame["role"] == "contender") & frame["time_us"].notna()).any()
    named = (x for x in refused if _is_users(x["impl"], results) or not has_table)
    reasons = {(x["impl"], str(x["cause"])) for x in named}
    found += [
        f"Not measured: {impl} is unsupported: {why}."
        for impl, why in sorted(reasons)[:_MOST_NAMED]
    ]
    slow = (entry for run in results.runs.values() for entry in run.slow_left_out)
    found += slow_lines(slow, set(frame["suite"]))
    others = frame[outcomes.is_for_other_gpus(frame) & (frame["role"] != "ceiling")]
    if kernels := len(others[["op", "impl"]].drop_duplicates()):
        ops = figures.some(list(others["op"].unique()), _MOST_NAMED)
        need = "a GPU" if set(others["gpu"]) == {"CPU"} else "another GPU"
        count = counted(kernels, "kernel that needs", "kernels that need")
        found.append(f"Not counted: {count} {need}, in {ops}.")
    return found


def _is_users(impl: str, results: Results) -> bool:
    """Tell whether a kernel is the user's own, as its prefix is no vendor's."""
    owner = impl.partition("/")[0]
    runs = results.runs.values()
    vendors = {
        name for run in runs for env in run.environments for name in (env.vendor, *env.libraries)
    }
    has_kernels = any(name.endswith(".py") for run in runs for name in run.user_files)
    return has_kernels and not any(name.startswith(owner) for name in (*vendors, "narrowbench"))


def setting(results: Results, frame: pd.DataFrame) -> list[str]:
    """Say where and how the times were taken."""
    found = []
    for (gpu, timer, cache, power), own in frame.groupby(SETTING, sort=False):
        gpus = (item.gpu for item in results.processes if item.gpu and item.gpu.name == gpu)
        drivers = dict.fromkeys(f", driver {item.driver}" for item in gpus if item.driver)
        method = provenance.method(str(timer), str(cache), str(power), set(own["rounds"]))
        if set(own["suite"]) == {SUITE}:  # No lone kernel was timed.
            method = "whole servers, under their own load."
        found.append(f"{gpu}{''.join(drivers)}: {method}")
    found += (provenance.versions(process, results) for process in results.processes)
    return list(dict.fromkeys([*found, *map(provenance.made_by, results.runs.values())]))


def warnings(results: Results, frame: pd.DataFrame) -> list[str]:
    return [
        *alarms(results, frame),
        *faults(frame),
        *caveat_lines(frame),
        *about_rounds(results, frame),
        *cautions(frame),
        *lock_warnings(results),
    ]


def alarms(results: Results, frame: pd.DataFrame) -> list[str]:
    """Give the warnings that must be read before any figure."""
    found = []
    if any(run.device == "cpu" for run in results.runs.values()):
        found.append("CPU run: times taken on a CPU say nothing about GPU kernels.")
    if not (frame["time_us"].notna() & (frame["role"] != "ceiling")).any():
        found.append("No kernel has a time.")
    if unreached := sum(row.cause == NOT_REACHED for row in results.measurements):
        missing = counted(unreached, "planned measurement was", "planned measurements were")
        found.append(f"The run stopped early: {missing} not made.")
    return [*found, *condition_warnings(frame), *moving_warnings(results), *results.warnings]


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
    """Say where cells had only one round, or got extra ones.

    `advise` deals out its own rounds, so there one round is no lack, and more are no noise.
    """
    found, contests = [], [name for name, run in results.runs.items() if run.question]
    is_contested, is_ok = frame["run"].isin(contests), frame["status"] == "ok"
    if (is_ok & ~is_contested & (frame["rounds"] == 1)).any():
        found.append(
            "One round gives no interval, so a small lead may be noise. "
            "Repeat the command with --resume --rounds 3."
        )
    planned = sum(len(run.plan) for run in results.runs.values())
    if extra := [row for row in results.measurements[planned:] if row.run not in contests]:
        cells, most = {(row.run, row.key[:-1]) for row in extra}, max(row.round for row in extra)
        found.append(f"{counted(len(cells), 'noisy cell')} got extra rounds, up to {most} in all.")
    is_backend = is_ok & is_contested & (frame["suite"] != SUITE)
    if len(rounds := frame.loc[is_backend, "rounds"].unique()) > 1:
        found.append(f"Backends that could win got up to {max(rounds)} rounds, and the rest fewer.")
    return found


def condition_warnings(frame: pd.DataFrame) -> list[str]:
    """Warn of signs that the GPU was not quiet and steady."""
    found = outcomes.ceiling_warnings(frame)
    for env, count in Counter(frame[frame["other_processes"] > 0]["env"]).items():
        found.append(f"Another process was on the GPU during {counted(count, 'cell')} of {env}.")
    return found
