"""What a worker finds inside a container, whatever the engine."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from narrowbench.harness.records.job import LEASE_FILE
from narrowbench.matrix.base.workspace import is_abandoned
from narrowbench.matrix.runners import Launch

PYTHON = "/opt/env/bin/python"
STAGE, EXCHANGE, JIT_CACHE = "/narrowbench/stage", "/narrowbench/job", "/narrowbench/cache"
LABEL, LEASE_LABEL = "narrowbench.job", "narrowbench.lease"
# No variable of the host is passed on: its GPU numbers mean nothing in here.
_VARIABLES = {
    # The UID has no passwd entry, and torch wants a name and a home for its caches.
    "USER": "narrowbench",
    "HOME": JIT_CACHE,
    "TORCHINDUCTOR_CACHE_DIR": f"{JIT_CACHE}/inductor",
    "PYTHONDONTWRITEBYTECODE": "1",
}


def variables(launch: Launch) -> dict[str, str]:
    folders = {name: _target(name, path) for name, path in launch.downloads.items()}
    return _VARIABLES | launch.variables | folders


def _target(variable: str, folder: Path) -> str:
    return f"/narrowbench/{variable.lower()}/{folder.name}"


def mounts(launch: Launch) -> list[tuple[Path, str, bool]]:
    """Give each mount's source, its target, and whether it is read-only."""
    return [
        (launch.stage, STAGE, True),
        (launch.exchange, EXCHANGE, False),
        (launch.jit_cache, JIT_CACHE, False),
        *((path, _target(name, path), True) for name, path in launch.downloads.items()),
    ]


def mount_options(folders: Iterable[tuple[Path, str, bool]]) -> list[str]:
    """Give the `--mount` options.

    Podman and Apptainer read each as a line of CSV, so a path may hold a comma or a colon.
    """
    lines = io.StringIO()
    csv.writer(lines).writerows(
        ["type=bind", f"source={source}", f"destination={target}", *["ro"] * read_only]
        for source, target, read_only in folders
    )
    return [f"--mount={line}" for line in lines.getvalue().splitlines()]


def labels(launch: Launch) -> dict[str, str]:
    return {LABEL: launch.exchange.name, LEASE_LABEL: str(launch.exchange / LEASE_FILE)}


def is_leftover(found: dict[str, str] | None) -> bool:
    """Tell whether a container's labels show that its command has ended.

    A container that never started cannot end itself when its command is killed.
    """
    return bool(found and LEASE_LABEL in found and is_abandoned(Path(found[LEASE_LABEL])))
