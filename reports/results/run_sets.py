"""A set of runs, such as one for each suite, that `runs.json` lets a folder give as one."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from narrowbench.harness.records.results import Run
from narrowbench.reports.results.errors import ReportError
from narrowbench.reports.results.files import matching

SET_FILE = "runs.json"


class RunSet(BaseModel, extra="forbid"):
    # The folder may be anyone's, so it can name only folders inside it.
    runs: Annotated[
        list[Annotated[str, Field(pattern=r"^[^./\x00][^/\x00]*$")]], Field(min_length=1)
    ]
    envs: list[str] = []  # If it leaves some out.


def read_set(folder: Path) -> RunSet | None:
    if not (file := folder / SET_FILE).is_file() or matching(folder, "*.jsonl"):
        return None
    try:
        return RunSet.model_validate_json(file.read_text("utf-8-sig", "replace"))
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{first['loc'][0]}: {first['msg']}" if first["loc"] else first["msg"]
        if first["type"] == "string_pattern_mismatch":
            problem = f"{first['input']!r} is not the name of a folder beside it"
        raise ReportError(f"{file}: {problem}") from error


def members(folder: Path) -> list[Path]:
    """The folders of a set's runs, or else the folder itself."""
    listed = read_set(folder)
    return [folder / name for name in listed.runs] if listed else [folder]


def shown_by(folder: Path, runs: list[Run]) -> set[tuple[str, str]]:
    """Each of the folder's runs with each of its environments, less those that a set omits."""
    places = {(run.run, env.name) for run in runs for env in run.environments}
    if not ((listed := read_set(folder)) and listed.envs):
        return places
    known = sorted({env for _, env in places})
    if unknown := [env for env in listed.envs if env not in known]:
        raise ReportError(f"{folder / SET_FILE}: {unknown[0]!r} is none of {', '.join(known)}")
    return {(run, env) for run, env in places if env in listed.envs}


def as_one_run(runs: list[Run]) -> Run:
    """What one run of all their cells would have planned. The provenance is the last one's."""
    last = runs[-1]
    if len(runs) == 1:
        return last
    if obstacle := _obstacle(runs):
        names = ", ".join(run.run for run in runs)
        raise ReportError(f"the runs {names} cannot stand for one run: {obstacle}")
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


def _obstacle(runs: list[Run]) -> str | None:
    if len({(run.gpu, run.method) for run in runs}) > 1:
        return "their GPUs or methods differ"
    digests: dict[str, str] = {}
    homes: dict[tuple[object, ...], str] = {}
    for run in runs:
        locks = {f"the lock of {env.name}": env.lock_digest for env in run.environments}
        for name, digest in (locks | run.user_files).items():
            if digests.setdefault(name, digest) != digest:
                return f"they differ in {name}"
        for cell in run.plan:
            if cell.role != "ceiling" and homes.setdefault(cell.key, run.run) != run.run:
                return f"two have the same {cell.suite} cell of {cell.impl} in {cell.env}"
    return None
