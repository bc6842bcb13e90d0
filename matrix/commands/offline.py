"""`narrowbench export` and `import`: carry environments to a host with no network."""

import hashlib
import platform
import shutil
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import read_text
from narrowbench.matrix.base.workspace import signals_interrupt
from narrowbench.matrix.catalog.environments.locks import read_lock, stored_lock
from narrowbench.matrix.catalog.environments.releases import adopt, named_releases
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix
from narrowbench.matrix.commands.build import fetch_downloads
from narrowbench.matrix.downloads.files import download_root, store
from narrowbench.matrix.runners.choice import builder
from narrowbench.matrix.runners.kinds import BuilderKind

MANIFEST = "manifest.json"
# The lock of a release that is not built in, which the other host could not make.
_LOCK = "lock.txt"
_DOWNLOADS = "downloads"  # As the cache has them.


class Manifest(BaseModel):
    format: Literal[1] = 1
    env: str
    runner: BuilderKind
    lock_digest: str
    platform: str
    files: dict[str, str]  # SHA-256, by path within the folder.


def export_environments(envs: list[Environment], kind: str, out: Path) -> None:
    locks = {env.name: read_lock(env) for env in envs}
    if taken := [out / name for name in locks if (out / name).exists()]:
        raise UsageError(f"{taken[0]} exists; choose another folder with --out")
    builders = {name: builder(kind, name, lock) for name, lock in locks.items()}
    releases = {env.name for env in envs if env.modelled_on}
    for env in envs:
        name, lock = env.name, locks[env.name]
        draft = out.absolute() / f".{name}.draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            with signals_interrupt():
                builders[name].export_to(draft, terminal.say)
                for file in fetch_downloads(env, lock, builders[name]).files():
                    copy = draft / _DOWNLOADS / file.relative_to(download_root())
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, copy)
            if name in releases:
                (draft / _LOCK).write_text(lock.text, encoding="utf-8")
            facts = {"env": name, "runner": kind, "lock_digest": lock.digest}
            manifest = Manifest.model_validate(
                facts | {"platform": _platform(), "files": _digests(draft)}
            )
            (draft / MANIFEST).write_text(f"{manifest.model_dump_json(indent=1)}\n", "utf-8")
            draft.rename(out / name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        print(out / name, _fingerprint(manifest))


def import_environments(matrix: Matrix, folders: list[Path]) -> None:
    """Install exported environments. Nothing is installed until every folder has been verified."""
    found = [(file.parent, _read(file)) for folder in folders for file in _manifests(folder)]
    builders, releases = [], []
    for folder, manifest in found:
        if _LOCK in manifest.files and (named := named_releases(matrix, [manifest.env])):
            lock = stored_lock(folder / _LOCK, manifest.env, manifest.lock_digest)
            releases.append((named[0], lock))
        else:
            lock = read_lock(matrix.select([manifest.env])[0])
        if lock.digest != manifest.lock_digest:
            raise UsageError(
                f"{folder} was made from another lock of {manifest.env}; export it with the same "
                "narrowbench and matrix as here"
            )
        # An older export names a Python too. The venv runner looks for one that fits the wheels.
        if manifest.platform.partition(",")[0] != _platform():
            raise UsageError(f"{folder} is for {manifest.platform}, but this is {_platform()}")
        builders.append(builder(manifest.runner, manifest.env, lock))
    for folder, manifest in found:
        _verify(folder, manifest)
    for env, lock in releases:
        adopt(env, lock)
    for (folder, manifest), runner in zip(found, builders, strict=True):
        runner.import_from(folder, terminal.say)
        for name, sha256 in manifest.files.items():
            if (inner := name.removeprefix(f"{_DOWNLOADS}/")) != name:
                store((folder / name).read_bytes(), sha256, download_root() / inner)
        print(manifest.env, _fingerprint(manifest))
        terminal.say(f"Run it with: narrowbench run {manifest.env} --runner {manifest.runner}")


def _platform() -> str:
    return f"{platform.system()} {platform.machine()}"


def _fingerprint(manifest: Manifest) -> str:
    """Hash an export's manifest.

    Both commands print it, so that a person can see that nothing was replaced on the way.
    """
    return f"sha256:{hashlib.sha256(manifest.model_dump_json().encode()).hexdigest()}"


def _digests(folder: Path) -> dict[str, str]:
    digests = {}
    # A copy that went through macOS has gained hidden files.
    for path in sorted(folder.rglob("[!.]*")):
        if path.is_file() and path != folder / MANIFEST:
            with path.open("rb") as file:
                name = path.relative_to(folder).as_posix()
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _manifests(folder: Path) -> list[Path]:
    files = [*folder.glob(MANIFEST)] or sorted(folder.glob(f"[!.]*/{MANIFEST}"))
    if not files:
        raise UsageError(f"{folder} holds no {MANIFEST}; give a folder from `narrowbench export`")
    return files


def _read(file: Path) -> Manifest:
    try:
        return Manifest.model_validate_json(read_text(file))
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in first["loc"])
        raise UsageError(f"{file}: {where}{first['msg']}") from error


def _verify(folder: Path, manifest: Manifest) -> None:
    found = _digests(folder)
    for name in sorted(found.keys() | manifest.files.keys()):
        if name not in found:
            raise UsageError(f"{folder / name} is missing; copy the folder again")
        if name not in manifest.files:
            raise UsageError(f"{folder / name} was not exported; remove it")
        if found[name] != manifest.files[name]:
            raise UsageError(f"{folder / name} does not match its hash; copy it again")
