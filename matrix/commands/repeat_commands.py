"""The commands that measure a pull request's table again, and make it from the new results."""

import glob
import itertools
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

from narrowbench.harness.records.results import METHODS, Measurement, Run
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.catalog.user_kernels.discovery import kernel_sources
from narrowbench.matrix.execution.replay import case_options
from narrowbench.matrix.execution.store import USER_FOLDER
from narrowbench.reports.analysis.head_to_head import HeadToHead
from narrowbench.reports.results.load import Results

# An option, and its value if it takes one.
Option = tuple[str, ...]
# Options that are repeated for each value, by what they vary: the shape, or a field.
_Grid = dict[str, frozenset[Option]]


def repeat_commands(
    every: list[list[HeadToHead]],
    results: Results,
    folders: Mapping[str, Path],
    asked: list[Option],
) -> list[list[str]]:
    """Give each as quoted pieces. `folders` are by run, and `asked` are `report`'s options."""
    rows = (row for pairs in every for pair in pairs for row in (pair.own, *pair.rivals))
    keys = {(x["run"], x["env"], x["suite"], x["op"], x["case"], x["impl"]) for x in rows}
    by_suite: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
    for row in results.measurements:
        if (row.run, *row.key[:-1]) in keys:
            by_suite[row.run, row.suite].append(row)
    unlocked = {
        (process.run, process.env)
        for process in results.processes
        if any(item.locked for item in process.lock_differences)
    }
    runs = [
        command
        for (run, _), own in by_suite.items()
        for command in _runs(own, results.runs[run], _shown(folders[run]) / USER_FOLDER, unlocked)
    ]
    names = (f"repeat-{count}" for count in itertools.count(1))
    outs = list(itertools.islice((name for name in names if not Path(name).exists()), len(runs)))
    commands = [[*command, ("--out", out)] for command, out in zip(runs, outs, strict=True)]
    commands.append([("narrowbench", "report"), *((out,) for out in outs), *asked])
    return [list(map(shlex.join, command)) for command in commands]


def _shown(folder: Path) -> Path:
    """Give a folder's path with no home in it, since the table will be public.

    narrowbench expands the tilde itself.
    """
    for parent, name in ((Path.cwd(), "."), (Path.home(), "~")):
        if folder.is_absolute() and folder.is_relative_to(parent) and parent != parent.parent:
            return name / folder.relative_to(parent)
    return folder


def _runs(
    rows: list[Measurement], run: Run, stored: Path, unlocked: set[tuple[str, str]]
) -> list[list[Option]]:
    """Give the `run` commands that measure these rows again.

    There are several where the cases are not every shape in every variant. `unlocked` has each run
    and environment whose packages were not the lock's.
    """
    envs = [env.name for env in run.environments if any(row.env == env.name for row in rows)]
    built_in = load_matrix().implementations
    options: list[Option] = [("--suite", rows[0].suite)]
    if any(row.impl not in built_in.get(row.op, {}) for row in rows):
        options += [("--kernel", str(stored / name)) for name in kernel_sources(run.user_files)]
        # Another kernel in these files may need its environment in the run.
        envs = [env.name for env in run.environments]
    options += [("--impl", glob.escape(impl)) for impl in dict.fromkeys(row.impl for row in rows)]
    head = ("narrowbench", "run", *envs)
    # Results hold no paths, so whoever repeats the run must fill these in.
    own_builds = (env for env in envs if "+" in env or (run.run, env) in unlocked)
    ending = _how(run, stored) + [("--python", f"{env}=PATH") for env in own_builds]
    cases = dict.fromkeys(tuple(case_options(row, run, str(stored))) for row in rows)
    pairs = [list(zip(words[::2], words[1::2], strict=True)) for words in cases]
    in_order = sorted(dict.fromkeys(x for case in pairs for x in case), key=_varies)
    return [
        [head, *options, *(x for x in in_order if any(x in own for own in grid.values())), *ending]
        for grid in _merged([{_varies(x): frozenset([x]) for x in case} for case in pairs])
    ]


def _varies(option: Option) -> str:
    return option[1].partition("=")[0] if option[0] == "--set" else option[0]


def _merged(grids: list[_Grid]) -> Iterable[_Grid]:
    """Join those that differ in one thing only, so that no further case is measured."""
    for name in dict.fromkeys(name for grid in grids for name in grid):
        joined: dict[object, _Grid] = {}
        for grid in grids:
            rest = frozenset(item for item in grid.items() if item[0] != name)
            first = joined.setdefault((name in grid, rest), grid)
            if name in grid:
                first[name] |= grid[name]
        grids = list(joined.values())
    return grids


def _how(run: Run, stored: Path) -> list[Option]:
    rounds, usual = max(cell.round for cell in run.plan), asdict(METHODS[run.device])
    options: list[Option] = [("--rounds", str(rounds))] * (rounds > 1)
    options += [(f"--{name}", x) for name, x in asdict(run.method).items() if x != usual[name]]
    options += [("--device", "cpu")] * (run.device == "cpu") + [("--lift-gates",)] * run.lift_gates
    options += [("--matrix", str(stored / "matrix.toml"))] * ("matrix.toml" in run.user_files)
    return options
