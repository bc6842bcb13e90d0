"""A set of runs, such as one for each suite, that `runs.json` lets a folder give as one."""

import itertools
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from narrowbench.harness.records.results import Run
from narrowbench.reports.results.errors import ReportError
from narrowbench.reports.results.files import matching
from narrowbench.reports.results.names import is_in

SET_FILE = "runs.json"
_MOST_BYTES = 1 << 20


def _inside(text: str) -> str:
    """Refuse a name that is not of a folder inside the set's own, which may be anyone's."""
    path = PurePosixPath(text)
    if len(path.parts) != 1 or path.is_absolute() or path.name == ".." or "\0" in text:
        raise ValueError(f"{text!r} is not the name of a folder beside it")
    return path.name


class RunSet(BaseModel, extra="forbid"):
    runs: Annotated[list[Annotated[str, AfterValidator(_inside)]], Field(min_length=1)]
    envs: Annotated[list[str], Field(min_length=1)] | None = None  # If it leaves some out.


def read_set(folder: Path) -> RunSet | None:
    if not (file := folder / SET_FILE).is_file() or matching(folder, "*.jsonl"):
        return None
    if file.stat().st_size > _MOST_BYTES:
        raise ReportError(f"{file} is larger than the limit of {_MOST_BYTES >> 20} MiB")
    try:
        listed = RunSet.model_validate_json(file.read_text("utf-8-sig", "replace"))
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join(
            [*map(str, first["loc"][:1]), first["msg"].removeprefix("Value error, ")]
        )
        if first["type"] == "extra_forbidden":
            problem = f'the keys are "runs" and "envs", not "{first["loc"][0]}"'
        raise ReportError(f"{file}: {problem}") from error
    if absent := [name for name in listed.runs if not (folder / name).is_dir()]:
        raise ReportError(f"{file} lists {absent[0]!r}, but there is no such folder beside it")
    return listed


def members(folder: Path) -> list[Path]:
    """Give the folders of a set's runs, or else the folder itself."""
    listed = read_set(folder)
    return [folder / name for name in dict.fromkeys(listed.runs)] if listed else [folder]


def shown_by(folder: Path, runs: list[Run]) -> set[tuple[str, str]]:
    """Pair each of a folder's runs with each of its environments, less those that a set omits."""
    places = {(run.run, env.name) for run in runs for env in run.environments}
    if not ((listed := read_set(folder)) and listed.envs):
        return places
    known = sorted({env for _, env in places})
    if unknown := [name for name in listed.envs if not any(is_in(name, env) for env in known)]:
        raise ReportError(
            f"{folder / SET_FILE} lists the environment {unknown[0]!r}, but its runs have only "
            f"{', '.join(known)}"
        )
    return {(run, env) for run, env in places if any(is_in(name, env) for name in listed.envs)}


def as_one_run(runs: list[Run], folders: dict[str, Path]) -> Run:
    """Merge runs into what one run of all their cells would have planned.

    The provenance is the last one's.
    """
    last = runs[-1]
    if len(runs) == 1:
        return last
    for first, second in itertools.combinations(runs, 2):
        if obstacle := _obstacle(first, second):
            names = (f"{folders[run.run]} (run {run.run})" for run in (first, second))
            raise ReportError(f"{' and '.join(names)} cannot stand for one run: {obstacle}")
    models = [model for run in runs for model in run.models]
    return replace(
        last,
        environments=[*{env.name: env for run in runs for env in run.environments}.values()],
        plan=[*{cell.key: cell for run in runs for cell in run.plan}.values()],
        lift_gates=any(run.lift_gates for run in runs),
        models=[model for index, model in enumerate(models) if model not in models[:index]],
        user_files={name: digest for run in runs for name, digest in run.user_files.items()},
        max_rounds=max(run.max_rounds or 0 for run in runs) or None,
        question=None,
    )


def _obstacle(first: Run, second: Run) -> str | None:
    ours, theirs = _facts(first), _facts(second)
    for name, value in ours.items():
        if theirs.get(name, value) != value:
            return f"{name} is {value} in one and {theirs[name]} in the other"
    keys = {cell.key for cell in first.plan if cell.role != "ceiling"}
    for cell in second.plan:
        if cell.key in keys:
            return f"both have {cell.impl} at {cell.parts.label} in {cell.env}"
    return None


def _facts(run: Run) -> dict[str, str]:
    return {
        "the GPU": run.gpu or "none",
        **{f"the {name}": value for name, value in asdict(run.method).items()},
        **{f"the lock of {env.name}": env.lock_digest for env in run.environments},
        **{f"the digest of {name}": digest for name, digest in run.user_files.items()},
    }
