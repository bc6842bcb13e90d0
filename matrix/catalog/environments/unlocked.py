"""For a dry run: plan with releases that may have no lock yet, and write none."""

import contextlib
from pathlib import Path

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.environments.locks import Lock, read_lock, stored_lock
from narrowbench.matrix.catalog.environments.release_locks import require_recent
from narrowbench.matrix.catalog.environments.releases import named_releases
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix
from narrowbench.reports.results.load import load_results


def as_locked_so_far(matrix: Matrix, names: list[str]) -> Matrix:
    envs = named_releases(matrix, names)
    for env in envs:
        require_recent(matrix, env)
    return matrix.including(envs)


def locks_so_far(envs: list[Environment], resumed: Path | None) -> dict[str, Lock]:
    """Give the locks that exist already.

    A pin must have its lock. A release has that of the resumed run, the cached one, or none.
    """
    locks = {env.name: read_lock(env) for env in envs if env.modelled_on is None}
    releases = {env.name: env for env in envs if env.name not in locks}
    for name, env in releases.items():
        with contextlib.suppress(UsageError):
            locks[name] = read_lock(env)
    if releases and resumed:
        for run in load_results([resumed]).runs.values():
            for planned in run.environments:
                file = resumed / "locks" / f"{planned.name}.txt"
                if planned.name in releases and any(file.parent.glob(f"{file.name}*")):
                    locks[planned.name] = stored_lock(file, planned.name, planned.lock_digest)
    return locks
