"""What produced the results."""

from collections.abc import Collection, Iterator

import pandas as pd

from narrowbench.harness.records.results import Difference, Gpu, PlannedEnvironment, Process, Run
from narrowbench.harness.records.text import counted
from narrowbench.reports.results.load import Results
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.table import Table

_EVIDENCE = {
    "hardware": "run on hardware",
    "contract": "contract checked; not yet run on this hardware",
    "none": "unchecked; not yet run on this hardware",
}


def provenance_tables(results: Results, frame: pd.DataFrame) -> list[Table]:
    return [
        _runs(results),
        _gpus(results),
        environments(results),
        _libraries(frame),
        *_user_files(results),
        *(_differences(process) for _, process in _first_processes(results)),
    ]


def made_by(run: Run) -> str:
    commit = run.narrowbench_commit or ""
    commit = commit and f", commit {commit[:12]}{'-dirty' * commit.endswith('-dirty')}"
    return f"narrowbench {run.narrowbench_version}{commit}, on {run.started[:10]}."


def versions(process: Process, results: Results) -> str:
    """Name the libraries that were installed, which need not be the pin's."""
    envs = (env for env in results.runs[process.run].environments if env.name == process.env)
    names = [name for env in envs for name in env.libraries if name in process.packages]
    found = [f"{name} {process.packages[name]}" for name in names]
    found += [f"CUDA {process.cuda}"] if process.cuda else []
    if process.cuda_compat:
        found.append(f"forward-compatibility libraries {process.cuda_compat}")
    line = f"{process.env} ran with {', '.join(found) or 'no recorded version'}."
    count = len(_departures(process))
    return line + f" {counted(count, 'package')} differed from its lock." * bool(count)


def lock_warnings(results: Results) -> list[str]:
    warnings = []
    for env, process in _first_processes(results):
        if not (departures := _departures(process)):
            continue
        warning = f"{env.name} did not run from its lock: {len(departures)} of its pins differ"
        named = [
            f"{item.package} is {item.installed or 'absent'}, not {item.locked}"
            for item in departures
            if item.package in env.libraries
        ]
        warnings.append(f"{warning} ({'; '.join(named)})." if named else f"{warning}.")
    return list(dict.fromkeys(warnings))


def moving_warnings(results: Results) -> list[str]:
    """Warn if a run met another card or installation, as one that was resumed elsewhere may."""
    found = []
    cards = {item.process: item.gpu.card for item in results.processes if item.gpu}
    if len(set(cards.values())) > 1:
        used: dict[tuple[str, str, str], set[str]] = {}
        for row in results.measurements:
            if row.status == "ok" and row.role != "ceiling" and row.process in cards:
                key = row.run, row.suite, row.parts.shape
                used.setdefault(key, set()).add(cards[row.process])
        if count := sum(len(own) > 1 for own in used.values()):
            shapes = counted(count, "shape was", "shapes were")
            found.append(f"{shapes} measured on more than one card of a model.")
    first: dict[tuple[str, str], dict[str, str]] = {}
    return found + list(
        dict.fromkeys(
            f"The packages of {item.env} changed during the run."
            for item in results.processes
            if first.setdefault((item.run, item.env), item.packages) != item.packages
        )
    )


def _departures(process: Process) -> list[Difference]:
    """Give the locked packages that are not installed as the lock says.

    Packages that the lock does not name, such as pip, are no departure from it.
    """
    return [item for item in process.lock_differences if item.locked]


def _first_processes(results: Results) -> Iterator[tuple[PlannedEnvironment, Process]]:
    """Give each run's environments, each with its first worker.

    Workers that replaced a crashed one ran in the same installation.
    """
    for run in results.runs.values():
        for env in run.environments:
            own = [
                item for item in results.processes if (item.run, item.env) == (run.run, env.name)
            ]
            if own:
                yield env, own[0]


def _runs(results: Results) -> Table:
    rows = [
        [
            run.run,
            run.started,
            run.narrowbench_version,
            figures.text(run.narrowbench_commit),
            run.harness_digest[:12],
        ]
        for run in results.runs.values()
    ]
    return Table("Runs", ["Run", "Started", "narrowbench", "Commit", "Harness digest"], rows)


def _user_files(results: Results) -> list[Table]:
    rows = [
        [f"user/{name}", digest[:12], run.run]
        for run in results.runs.values()
        for name, digest in run.user_files.items()
    ]
    return [Table("The user's own files", ["File", "SHA-256", "Run"], rows)] if rows else []


def _gpus(results: Results) -> Table:
    cards: dict[Gpu, dict[str, None]] = {}
    for process in results.processes:
        if process.gpu:
            cards.setdefault(process.gpu, {})[process.env] = None
    rows = [
        [
            gpu.name,
            gpu.card,
            gpu.capability,
            figures.text(gpu.driver),
            figures.figure(gpu.power_limit_w),
            figures.text(gpu.max_sm_mhz),
            figures.text(gpu.max_memory_mhz),
            ", ".join(envs),
        ]
        for gpu, envs in cards.items()
    ]
    headers = ["GPU", "Card", "Capability", "Driver", "Power limit (W)", "Max SM MHz"]
    return Table("GPUs", [*headers, "Max memory MHz", "Environments"], rows, (4, 5, 6))


def environments(results: Results) -> Table:
    """Make the table of environments. Runs that had the same installation share a line."""
    runs: dict[tuple[str, ...], list[str]] = {}
    for env, process in _first_processes(results):
        facts = (
            env.name,
            process.runner,
            process.lock_digest[:12],
            figures.text(process.image_id and process.image_id.removeprefix("sha256:")[:12]),
            process.python,
            figures.text(process.cuda),
            figures.text(process.nvcc),
            figures.text(process.cuda_compat),
            ", ".join(f"{name} {process.packages.get(name, 'absent')}" for name in env.libraries),
        )
        runs.setdefault(facts, []).append(process.run)
    rows = [[name, ", ".join(own), *rest] for (name, *rest), own in runs.items()]
    headers = ["Environment", "Run", "Runner", "Lock", "Image", "Python", "CUDA", "nvcc"]
    return Table("Environments", [*headers, "cuda-compat", "Libraries"], rows)


def _libraries(frame: pd.DataFrame) -> Table:
    rows = [
        [*map(str, names), figures.text(_last(group["library"])), _evidence(group)]
        for names, group in frame.loc[
            frame["role"] != "ceiling",
            ["op", "impl", "env", "library", "evidence", "status", "gpu"],
        ].groupby(["op", "impl", "env"], sort=False)
    ]
    headers = ["Operation", "Implementation", "Environment", "Loaded from", "Evidence"]
    return Table("Implementations", headers, rows)


def _last(values: "pd.Series[str]") -> str | None:
    return next(iter(values.dropna()[::-1]), None)


def _evidence(rows: pd.DataFrame) -> str:
    found = set(rows["evidence"].dropna())
    on_gpu = rows[rows["gpu"] != "CPU"]
    if "hardware" not in found and (on_gpu["status"] == "wrong").any():
        return "run on this hardware, but never right"
    return next((text for level, text in _EVIDENCE.items() if level in found), figures.ABSENT)


def _differences(process: Process) -> Table:
    rows = [
        [item.package, figures.text(item.locked), item.installed or "absent"]
        for item in _departures(process)
    ]
    extra = len(process.lock_differences) - len(rows)
    return Table(
        f"How {process.env} differed from its lock in run {process.run}",
        ["Package", "Locked", "Installed"],
        rows,
        caption=f"Installed but not in the lock: {extra} more, listed in the results files."
        if extra
        else "",
        detail=True,
    )


def method(timer: str, cache: str, power: str, rounds: Collection[int]) -> str:
    """Name the timing options and the rounds, and say what the default timer's figures mean."""
    fewest, most = min(rounds), max(rounds)
    counts = counted(most, "round") if fewest == most else f"{fewest} to {most} rounds"
    text = f"timer {timer}, cache {cache}, power {power}, {counts}."
    if timer != "trace":
        return text
    states = ["with L2 emptied"] * (cache == "cold") + ["after a rest"] * (power == "burst")
    meaning = ["A time is how long the GPU was busy, without launch cost", " and ".join(states)]
    return f"{text} {', '.join(filter(None, meaning))}."
