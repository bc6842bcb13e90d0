"""`--matrix`: a user's own pins, beside the built-in ones.

A file may be older than narrowbench, so what it adds may since have become built in. It then goes
on meaning what it did, with a warning. Only what was built in from the start is closed to it.
"""

import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import read_text
from narrowbench.matrix.catalog.environments.locks import LOCK_FILE
from narrowbench.matrix.catalog.environments.vendors import (
    BUILT_IN,
    Environment,
    Matrix,
    load_matrix,
)
from narrowbench.matrix.catalog.toml_files import parse_table, validate

# What the first release had. No file has ever been able to mean anything else by these.
_FIRST_PINS = {
    "torch": ["2.11.0"],
    "vllm": ["0.26.0", "0.35.0"],
    "sglang": ["0.5.15.post1", "0.5.23"],
    "sgl-kernel": ["0.3.21"],
    "flashinfer": ["0.6.12"],
    "torchao": ["0.15.0", "0.18.0"],
    "transformer-engine": ["2.21.0"],
}
_FIRST_TOOLCHAINS = ["cuda-13.0", "cuda-13.2"]

_Table = dict[str, Any]


def open_matrix(path: Path | None) -> Matrix:
    if path is None:
        return load_matrix()
    path = path.expanduser().absolute()
    text, ours = read_text(path), parse_table(read_text(BUILT_IN), BUILT_IN)
    theirs = parse_table(text, path)
    merged = {name: _merged(ours.get(name), value, path, [name]) for name, value in theirs.items()}
    matrix = validate(Matrix, ours | merged, path).extended_by(path, text, [])
    own = {env.name: env for env in matrix.environments()}
    kept = [
        env
        for env in load_matrix().environments()
        if not (_defines(theirs, env) and _stays_the_users(own[env.name], env, path))
    ]
    return matrix.including(kept)


def is_repeated(matrix: Matrix, env: Environment) -> bool:
    """Whether the user's file has this pin too, and the built-in lock serves it."""
    texts = (data.decode() for data in matrix.user_files.values())
    return not env.matrix_file and any(_defines(tomllib.loads(text), env) for text in texts)


def _defines(theirs: _Table, env: Environment) -> bool:
    versions = theirs.get("vendors", {}).get(env.vendor, {}).get("versions", {})
    return env.version in versions and env.version not in _FIRST_PINS.get(env.vendor, [])


def _stays_the_users(theirs: Environment, ours: Environment, path: Path) -> bool:
    """Their results were measured with their lock, and new ones must compare with those."""
    as_ours = replace(theirs, folder=ours.folder, is_default=ours.is_default, matrix_file=None)
    if (theirs.folder / LOCK_FILE).is_file() or as_ours != ours:
        terminal.say(
            f"narrowbench: {ours.name} is now built in, but {path.name} defines it too, so yours "
            f"is used, with its lock in {theirs.folder}. Other people's {ours.name} may have other "
            "packages. To use the built-in one, remove it from your file."
        )
        return True
    terminal.say(
        f"narrowbench: {ours.name} is now built in, just as {path.name} defines it, and you have "
        "no lock of it, so the built-in lock is used. You can remove it from your file."
    )
    return False


def _merged(ours: Any, theirs: Any, path: Path, keys: list[str]) -> Any:
    are_tables = isinstance(ours, dict) and isinstance(theirs, dict)
    match keys:
        case ["vendors", _, "default"]:
            return theirs
        case ["toolchains"] | ["vendors"] | ["vendors", _] | ["vendors", _, "versions"]:
            if are_tables:
                return ours | {
                    name: _merged(ours[name], value, path, [*keys, name]) if name in ours else value
                    for name, value in theirs.items()
                }
        case ["vendors", vendor, "versions", version]:
            if version not in _FIRST_PINS.get(vendor, []):
                return theirs
            # A pin may have gained keys, which leave its lock as it was.
            if are_tables and _same_pin(theirs, ours):
                return ours
        case ["toolchains", name]:
            if name not in _FIRST_TOOLCHAINS or theirs == ours:
                return theirs
        case ["vendors", vendor, _] if vendor not in _FIRST_PINS:
            return theirs
        case _:
            return _private(ours, theirs, path, ".".join(keys))
    raise UsageError(f"{path}: {'.'.join(keys)} is built in, and cannot change; add another name")


def _same_pin(theirs: _Table, ours: _Table) -> bool:
    return all(theirs.get(key) == ours.get(key) for key in {*theirs, "requires", "toolchain"})


def _private(ours: Any, theirs: Any, path: Path, where: str) -> Any:
    """This names code of ours. A whole copy of an earlier matrix has it as it was then."""
    if not _has_no_new_name(theirs, ours):
        raise UsageError(f"{path}: {where}: only vendors and toolchains can be added")
    if not _is_part(theirs, ours):
        terminal.say(f"narrowbench: {path.name}: {where} is built in, so yours is ignored.")
    return ours


def _has_no_new_name(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return all(_has_no_new_name(value, ours.get(name)) for name, value in theirs.items())
    return ours is not None


def _is_part(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return all(_is_part(value, ours.get(name)) for name, value in theirs.items())
    if isinstance(theirs, list) and isinstance(ours, list):
        return all(item in ours for item in theirs)
    return bool(theirs == ours)
