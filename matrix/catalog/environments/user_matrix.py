"""`--matrix`: a user's own pins, beside the built-in ones.

What a file defines may since have become built in. It then goes on meaning what it did.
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
    Environment,
    Matrix,
    built_in_table,
    load_matrix,
)
from narrowbench.matrix.catalog.toml_files import parse_table, validate

_Table = dict[str, Any]
# How deep each table is merged. Below that, as with a pin, the user's replaces ours whole.
_DEPTHS = {"vendors": 3, "toolchains": 1}


def open_matrix(path: Path | None) -> Matrix:
    if path is None:
        return load_matrix()
    path = path.expanduser().absolute()
    text, ours = read_text(path), built_in_table()
    theirs = parse_table(text, path)
    if others := [name for name in theirs if name not in _DEPTHS]:
        raise UsageError(
            f"{path}: only vendors and toolchains can be added, so remove {', '.join(others)}"
        )
    merged = {name: _merged(ours[name], value, _DEPTHS[name]) for name, value in theirs.items()}
    matrix = validate(Matrix, ours | merged, path).extended_by(path, text, [])
    own = {env.name: env for env in matrix.environments()}
    kept = [
        env
        for env in load_matrix().environments()
        if not (_defines(theirs, env) and _stays_the_users(own[env.name], env, path))
    ]
    return matrix.including(kept)


def is_repeated(matrix: Matrix, env: Environment) -> bool:
    """Tell whether the user's file has this pin too, and the built-in lock serves it."""
    texts = (data.decode() for data in matrix.user_files.values())
    return not env.matrix_file and any(_defines(tomllib.loads(text), env) for text in texts)


def _defines(theirs: _Table, env: Environment) -> bool:
    return env.version in theirs.get("vendors", {}).get(env.vendor, {}).get("versions", {})


def _stays_the_users(theirs: Environment, ours: Environment, path: Path) -> bool:
    """Tell whether the user's pin is used. New results must compare with those from their lock."""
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


def _merged(ours: Any, theirs: Any, depth: int) -> Any:
    if not (depth and isinstance(ours, dict) and isinstance(theirs, dict)):
        return theirs
    return ours | {name: _merged(ours.get(name), own, depth - 1) for name, own in theirs.items()}
