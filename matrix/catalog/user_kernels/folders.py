"""`--kernel FOLDER`: which of a folder's files belong to its kernels."""

import itertools
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from narrowbench.matrix.base import paths, terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import read_bytes, read_text
from narrowbench.matrix.catalog.user_kernels.imports import imported_by
from narrowbench.reports.results.files import RUN_FILE, forms

# Every results folder and every Slurm job gets a copy.
MOST_FILE_BYTES, MOST_BYTES, MOST_FILES = 4 << 20, 64 << 20, 5000

# Nobody expects these to be copied. Hidden files may hold secrets too.
_LITTER = (
    *(".*", "__pycache__", "*.pyc", "*.egg-info", "node_modules", "*~", "#*#"),
    *("*.log", "nohup.out", "slurm-*.out", "*.ncu-rep", "*.nsys-rep"),
)
# A folder that holds one of these is a run's results, a virtual environment or a cache.
_MARKS = (*forms(RUN_FILE), "pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_BUILD_FOLDERS = ("build", "dist", "cmake-build-*")
_BUILT_FILES = ("*.o", "*.a", "*.so", "*.so.[0-9]*", "*.cubin", "*.fatbin", "*.whl")


# Results are made to be published, so only sources are stored, and what this file asks for.
INCLUDE_FILE = "narrowbench.include"
_COMPILED = (".cu", ".cuh", ".ptx", ".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".inl")


def read_folder(folder: Path, has_kernels: Callable[[str, bytes], bool]) -> dict[str, bytes]:
    """Give the files to store, by their paths within the folder. A warning names the others."""
    try:
        walked = itertools.islice(_walk(folder, [folder.resolve()]), MOST_FILES + 1)
        reasons = {path.relative_to(folder).as_posix(): why_not for path, why_not in walked}
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    too_much = UsageError(
        f"{folder} holds more than {MOST_FILES} files or {MOST_BYTES >> 20} MiB; "
        "give --kernel a folder with only what the kernel needs"
    )
    if len(reasons) > MOST_FILES:
        raise too_much
    usable = [name for name, why_not in reasons.items() if not why_not]
    needed = _needed(folder, usable, has_kernels)
    if sum((folder / name).stat().st_size for name in needed) > MOST_BYTES:
        raise too_much
    if left_out := [f"{name} ({why_not})" for name, why_not in reasons.items() if why_not]:
        terminal.warn(f"left out of {folder}: {terminal.some(left_out)}")
    if others := [name for name in usable if name not in needed]:
        terminal.warn(
            f"not stored from {folder}: {terminal.some(others)}. If a kernel needs one, list it "
            f"in {folder / INCLUDE_FILE}."
        )
    return {name: read_bytes(folder / name) for name in usable if name in needed}


def _needed(folder: Path, names: list[str], has_kernels: Callable[[str, bytes], bool]) -> set[str]:
    def read(name: str) -> bytes:
        return read_bytes(folder / name)

    lines = read_text(folder / INCLUDE_FILE).split("\n") if INCLUDE_FILE in names else []
    asked = set()
    for glob in (line for line in map(str.strip, lines) if line and not line.startswith("#")):
        own = glob.removeprefix("./").rstrip("/")
        if not (found := {x for x in names if x == own or _is_under(x, own)}):
            raise UsageError(f"{folder / INCLUDE_FILE} lists {glob!r}, which is no file to store")
        asked |= found
    python = {name for name in names if name.endswith(".py")}
    roots = [name for name in sorted(python) if name in asked or has_kernels(name, read(name))]
    compiled = {name for name in names if name.endswith(_COMPILED) or name == INCLUDE_FILE}
    return asked | compiled | imported_by(roots, python, read, folder.resolve().name)


def _is_under(name: str, glob: str) -> bool:
    return fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}/*")


def is_stored_member(name: str) -> bool:
    """Tell whether a stored name could be that of a file in a kernel's folder.

    It comes from a results folder, which may be anyone's.
    """
    folder, *parts = name.split("/")
    is_folder = re.fullmatch(r"[A-Za-z0-9]\w*", folder, re.ASCII)
    return bool(is_folder and parts and all(map(_is_plain, parts)))


def _is_plain(name: str) -> bool:
    return name[:1] not in ("", ".") and name.isprintable() and "\\" not in name


def _walk(folder: Path, within: list[Path]) -> Iterator[tuple[Path, str | None]]:
    """Give each file, or what is left out and why. `within` is this folder and those above it."""
    for path in sorted(folder.iterdir()):
        if _matches(path, _LITTER) or _is_generated(path):
            continue
        if why_not := _why_not(path, within):
            yield path, why_not
        elif path.is_dir():
            yield from _walk(path, [*within, path.resolve()])
        else:
            yield path, None


def _is_generated(path: Path) -> bool:
    return path.is_dir() and (
        any((path / mark).exists() for mark in _MARKS)
        or path.resolve() == paths.cache_root().resolve()
    )


def _why_not(path: Path, within: list[Path]) -> str | None:
    if not _is_plain(path.name):
        return "its name is not plain text"
    if not (path.is_dir() or path.is_file()):
        return "neither a file nor a folder"
    if not path.resolve().is_relative_to(within[0]) or path.resolve() in within:
        return "a link that leads out"
    if path.is_dir():
        is_built = _matches(path, _BUILD_FOLDERS) or (path / "CMakeCache.txt").exists()
        return "build output" if is_built else None
    if _matches(path, _BUILT_FILES):
        return "build output"
    return f"over {MOST_FILE_BYTES >> 20} MiB" if path.stat().st_size > MOST_FILE_BYTES else None


def _matches(path: Path, globs: tuple[str, ...]) -> bool:
    return any(fnmatchcase(path.name, glob) for glob in globs)
