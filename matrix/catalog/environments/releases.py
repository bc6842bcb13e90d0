"""Releases that no matrix pins, such as `vllm-0.34.0`: locked when first named, and then cached."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from packaging.version import InvalidVersion, Version

from narrowbench.matrix.base import paths, terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.workspace import holding
from narrowbench.matrix.catalog.environments.locks import LOCK_FILE, Lock, read_lock, stored_lock
from narrowbench.matrix.catalog.environments.release_locks import LINUX, lock_release, package_of
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix
from narrowbench.reports.results.load import load_results


def with_releases(
    matrix: Matrix, names: list[str], resumed: Path | None = None, *, is_trusted: bool = False
) -> Matrix:
    """Add the releases among the names. A run that is resumed goes on with its own locks."""
    envs = named_releases(matrix, names)
    stored = _locks_of(resumed, envs) if envs and resumed else {}
    for env in envs:
        if env.name not in stored:
            provide(matrix, env)
        elif not (
            is_trusted or _cached(env) == stored[env.name] or _mark(stored[env.name]).exists()
        ):
            raise UsageError(
                f"{stored[env.name].place} was not made on this machine; read it, then add --trust "
                "to install and run its packages"
            )
    return matrix.including([_holding(env, stored.get(env.name)) for env in envs])


def named_releases(matrix: Matrix, names: list[str]) -> list[Environment]:
    """Give the releases among the names.

    They may have no lock yet. A name that can mean nothing is refused.
    """
    pins = {name: env for env in matrix.environments() for name in env.names}
    found = {}
    for name in dict.fromkeys(name.partition("+")[0] for name in names):
        if name in pins:
            _warn_if_superseded(pins[name], name)
        elif env := _release(matrix, name):
            found[name] = env
    matrix.including(list(found.values())).select(names, own_builds=True)
    return list(found.values())


def cached_releases(matrix: Matrix) -> list[str]:
    pins = {env.name for env in matrix.environments()}
    names = sorted(file.parent.name for file in _cache().glob(f"[!.]*/{LOCK_FILE}"))
    return [name for name in names if name not in pins and _release(matrix, name)]


def provide(matrix: Matrix, env: Environment, *, upgrade: bool = False) -> Lock:
    """Give a release's lock, and make it if the cache lacks it.

    The cached lock is kept until an upgrade, so that the name goes on meaning one thing.
    """
    with _turn(env):
        if upgrade or not _is_locked(matrix, env):
            _put(lock_release(matrix, env, upgrade=upgrade), env.folder)
    return read_lock(env)


def adopt(env: Environment, lock: Lock) -> None:
    """Make a lock from another machine the cached one."""
    with _turn(env):
        if (earlier := _cached(env)) != lock:
            _put(lock, env.folder)
    if earlier not in (None, lock):
        terminal.say(f"{env.name} had another lock here. It now means the imported one.")


def _cache() -> Path:
    return paths.cache_root() / "releases"


def _release(matrix: Matrix, name: str) -> Environment | None:
    """Give the release that a name stands for: its vendor's nearest pin, at another version."""
    parts = re.fullmatch(r"(.+)-(\d[a-z0-9.]{0,40})", name, re.ASCII)
    if parts is None or (version := _parsed(parts[2])) is None:
        return None
    pins = [env for env in matrix.environments() if env.vendor == parts[1] and package_of(env)]
    # The cache is shared by every matrix file, so a user's pins are the last resort.
    pins = [env for env in pins if not env.matrix_file] or pins
    known = {found: env for env in pins if (found := _parsed(env.version))}
    if not known:
        return None
    below, above = [v for v in known if v <= version], [v for v in known if v > version]
    closest = min(
        [*sorted(below)[-1:], *sorted(above)[:1]],
        key=lambda v: [abs(a - b) for a, b in zip(v.release, version.release, strict=False)],
    )
    model = known[closest]
    if closest == version:
        raise UsageError(f"{name} is spelt {model.name}")
    return replace(
        model,
        version=parts[2],
        is_default=False,
        folder=_cache() / name,
        matrix_file=None,
        modelled_on=model,
    )


def _parsed(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def _cached(env: Environment) -> Lock | None:
    try:
        return read_lock(env)
    except UsageError:
        return None


def _is_locked(matrix: Matrix, env: Environment) -> bool:
    """Tell whether the cached lock has every package that is needed.

    A later narrowbench may need more in an environment.
    """
    lock = _cached(env)
    needed = {package_of(env.modelled_on or env), *matrix.harness_requires}
    return lock is not None and needed <= lock.pins(LINUX).keys()


@contextmanager
def _turn(env: Environment) -> Iterator[None]:
    """Keep other commands off a release, so that two that name it get one lock."""
    _cache().mkdir(parents=True, exist_ok=True)
    with holding(_cache() / f".{env.name}.lock"):
        yield


def _put(lock: Lock, folder: Path) -> None:
    """Write a lock into the cache, whole or not at all, and mark it as trusted."""
    with tempfile.TemporaryDirectory(prefix=".", dir=_cache()) as scratch:
        lock.write_files(draft := Path(scratch, "lock"))
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    _mark(lock).touch()


def _mark(lock: Lock) -> Path:
    """Name the file that says that a lock was made here, or trusted."""
    return _cache() / f".{lock.digest}.known"


def _locks_of(folder: Path, envs: list[Environment]) -> Mapping[str, Lock]:
    """Read these releases' locks from a results folder, by the name without a label.

    A run that was killed at once may not have stored them.
    """
    names, locks = {env.name for env in envs}, {}
    for run in load_results([folder]).runs.values():
        for env in run.environments:
            name = env.name.partition("+")[0]
            if name in names and any(folder.glob(f"locks/{env.name}.txt*")):
                file = folder / "locks" / f"{env.name}.txt"
                locks[name] = stored_lock(file, env.name, env.lock_digest)
    return locks


def _holding(env: Environment, lock: Lock | None) -> Environment:
    """Give the environment with a folder that holds this lock.

    A run's own lock does not displace the cached one.
    """
    if lock is None:
        return env
    with _turn(env):
        if _cached(env) not in (None, lock):
            env = replace(env, folder=_cache() / f".{env.name}-{lock.digest[:12]}")
        if _cached(env) != lock:
            _put(lock, env.folder)
    return env


def _warn_if_superseded(pin: Environment, name: str) -> None:
    earlier = replace(pin, folder=_cache() / name, modelled_on=pin)
    if (lock := _cached(earlier)) and lock != _cached(pin):
        terminal.say(
            f"narrowbench: {name} is now a pin, with another lock than the one that was made for "
            f"it here. The pin's is used; `reproduce` repeats earlier results with their own. "
            f"Delete {earlier.folder} to end this warning."
        )
