"""The two sides of a comparison, and which cell of one answers to which of the other."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from narrowbench.harness.records.reasons import NOT_REACHED
from narrowbench.harness.records.results import PlannedEnvironment, Run
from narrowbench.reports.analysis.collate import Row, as_ranked, records
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.results.errors import ReportError
from narrowbench.reports.results.load import Results, load_results
from narrowbench.reports.results.run_sets import as_one_run
from narrowbench.reports.results.subset import of_impls


@dataclass(frozen=True)
class Side:
    results: Results
    run: Run
    envs: list[PlannedEnvironment]
    rows: pd.DataFrame
    names_its_env: bool = False


def open_side(text: str, defaults: Container[str] = (), impls: Sequence[str] = ()) -> Side:
    """Read DIR or DIR@ENV. A folder whose own name holds an @ is taken as it is."""
    folder, at, wanted = text.rpartition("@")
    if not at or Path(text).expanduser().exists():
        folder, wanted = text, ""
    results = of_impls(load_results([Path(folder).expanduser()]), [*impls])
    return side_of(Report(results), wanted, defaults)


def side_of(report: Report, wanted: str = "", defaults: Container[str] = ()) -> Side:
    results = report.results
    run = as_one_run([*results.runs.values()], results.folders)
    envs = [find_environment(run, wanted, defaults)] if wanted else run.environments
    frame = as_ranked(report.frame)
    return Side(results, run, envs, frame[frame["env"].isin([e.name for e in envs])], bool(wanted))


def find_environment(run: Run, wanted: str, defaults: Container[str] = ()) -> PlannedEnvironment:
    """Find one environment of a run by its name.

    The version may be left out, as in vllm or vllm+mine. Of several, it means a default pin.
    """
    found = [env for env in run.environments if wanted in (env.name, _without_version(env))]
    found = [env for env in found if env.name.partition("+")[0] in defaults] or found
    if len(found) != 1:
        names = ", ".join(env.name for env in found or run.environments)
        fault = "could be any" if found else "is none"
        raise ReportError(f"{wanted!r} {fault} of the run's environments: {names}")
    return found[0]


def _without_version(env: PlannedEnvironment) -> str:
    return env.vendor + env.name.removeprefix(f"{env.vendor}-{env.version}")


def pair_environments(old: Side, new: Side) -> list[tuple[PlannedEnvironment, PlannedEnvironment]]:
    """Pair the two sides' environments by name, and then by vendor.

    So an upgrade is compared with what it replaced.
    """
    if old.names_its_env and new.names_its_env:
        return [(old.envs[0], new.envs[0])]
    pairs = [(a, b) for a in old.envs for b in new.envs if a.name == b.name]
    paired = {env.name for env, _ in pairs}
    for vendor in dict.fromkeys(env.vendor for env in old.envs):
        olds, news = (
            [env for env in side.envs if env.vendor == vendor and env.name not in paired]
            for side in (old, new)
        )
        if olds and news and len(olds) + len(news) > 2:
            names = ", ".join(env.name for env in olds + news)
            raise ReportError(f"which of {names} go together? Name two, as DIR@ENV")
        pairs += zip(olds, news, strict=False)
    return pairs


@dataclass(frozen=True)
class Pairing:
    pairs: list[tuple[Row, Row]]
    # The contenders that have no partner. A run measures its yardsticks in only one environment.
    only_old: list[Row]
    only_new: list[Row]


def pair_cells(old: Side, new: Side) -> Pairing:
    renamed = {a.name: b.name for a, b in pair_environments(old, new)}
    unpaired = {key_of(row): row for row in _cells(new)}
    pairs, only_old = [], []
    for row in _cells(old):
        if partner := unpaired.pop((renamed.get(row["env"]), *key_of(row)[1:]), None):
            pairs.append((row, partner))
        else:
            only_old.append(row)
    alone = ([*filter(is_contender, rows)] for rows in (only_old, unpaired.values()))
    return Pairing(pairs, *alone)


def is_contender(row: Row) -> bool:
    return bool(row["role"] == "contender")


def is_unreached(row: Row) -> bool:
    return bool(row["cause"] == NOT_REACHED)


def _cells(side: Side) -> list[Row]:
    return records(side.rows[side.rows["role"] != "ceiling"])


def key_of(row: Row) -> tuple[str | None, ...]:
    """Give a row's key, which is a measurement's without the round."""
    return row["env"], row["suite"], row["op"], row["case"], row["impl"]
