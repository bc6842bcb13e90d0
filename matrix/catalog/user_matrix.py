"""`--matrix`: a user's own pins, beside the built-in ones."""

from pathlib import Path
from typing import Any

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import read_text
from narrowbench.matrix.catalog.toml_files import parse_table, validate
from narrowbench.matrix.catalog.vendors import BUILT_IN, Environment, Matrix, load_matrix

# The rest of the matrix names code of ours, and is private.
_OPEN_TABLES = ("vendors", "toolchains")


def open_matrix(path: Path | None) -> Matrix:
    if path is None:
        return load_matrix()
    path = path.expanduser().absolute()
    text, table = read_text(path), parse_table(read_text(BUILT_IN), BUILT_IN)
    for name, value in parse_table(text, path).items():
        if name in _OPEN_TABLES:
            table[name] = _merged(table[name], value, path, name)
        elif not _is_part(value, table.get(name)):
            raise UsageError(f"{path}: {name}: only vendors and toolchains can be added")
    own = frozenset(env.name for env in load_matrix().environments())
    return validate(Matrix, table, path).extended_by(path, text, own)


def lockable(matrix: Matrix, names: list[str]) -> list[Environment]:
    """Someone who locks their own pins does not mean to rewrite the built-in locks."""
    if names:
        return matrix.select(names)
    envs = [env for env in matrix.environments() if env.matrix_file or not matrix.user_files]
    if not envs:
        raise UsageError("your matrix adds no pin, so there is nothing to lock")
    return envs


def _is_part(theirs: Any, ours: Any) -> bool:
    """A user's file may be a whole copy of an earlier release's matrix, which had less in it."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return all(_is_part(value, ours.get(name)) for name, value in theirs.items())
    if isinstance(theirs, list) and isinstance(ours, list):
        return all(item in ours for item in theirs)
    return bool(theirs == ours)


def _merged(ours: Any, theirs: Any, path: Path, where: str) -> Any:
    """A built-in name must mean the same lock for everyone, so only a default can change."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        is_pin = where.split(".")[2:3] == ["versions"] and where.count(".") > 2
        if not is_pin:
            return ours | {
                name: _merged(ours[name], value, path, f"{where}.{name}") if name in ours else value
                for name, value in theirs.items()
            }
    if ours != theirs and not where.endswith(".default"):
        raise UsageError(f"{path}: {where} is built in, and cannot change; add another name")
    return theirs
