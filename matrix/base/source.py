"""Which narrowbench is running, and a copy of its harness for the environments."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from narrowbench.harness.records.job import USER_PACKAGE
from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.processes import run_command

_ENTRY_POINT = "from narrowbench.harness.worker.main import main\n\nmain()\n"


@dataclass(frozen=True)
class Harness:
    digest: str
    files: dict[str, str]  # A short digest of each, so that a difference can be named.


def stage_harness(stage: Path) -> Harness:
    """Make `python STAGE` start a worker.

    The package is copied, with the harness alone: in an installed wheel, its parent folder holds
    the host's packages, which must not leak into a vendor's environment.
    """
    package = stage / "narrowbench"
    shutil.copytree(
        paths.HARNESS, package / "harness", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copyfile(paths.PACKAGE / "__init__.py", package / "__init__.py")
    (stage / "__main__.py").write_text(_ENTRY_POINT, encoding="utf-8")
    return identify_harness(package)


def identify_harness(package: Path = paths.PACKAGE) -> Harness:
    hasher, files = hashlib.sha256(), {}
    for name in sorted(
        file.relative_to(package).as_posix() for file in package.glob("harness/**/*.py")
    ):
        text = (package / name).read_text(encoding="utf-8")
        hasher.update(f"{name}\0{text}\0".encode())
        files[name] = hashlib.sha256(text.encode()).hexdigest()[:8]
    return Harness(hasher.hexdigest(), files)


def stage_kernels(stage: Path, user_files: dict[str, bytes]) -> None:
    if kernels := {name: data for name, data in user_files.items() if name != "matrix.toml"}:
        for name, data in {"__init__.py": b"", **kernels}.items():
            (stage / USER_PACKAGE / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / USER_PACKAGE / name).write_bytes(data)


def commit() -> str | None:
    """Give the git commit, ending in "-dirty" if a tracked file differs from it."""
    if not (paths.IS_CHECKOUT and (paths.ROOT / ".git").exists()):
        return _installed_commit()
    describe = ["describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return run_command("git", ["git", "-C", paths.ROOT, *describe]).splitlines()[-1]
    except SetupError:
        return None


def _installed_commit() -> str | None:
    """Give the commit that an installer recorded, as they do when they install from a git URL."""
    try:
        origin = metadata.distribution("narrowbench").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        return None
    found: str | None = json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
    return found
