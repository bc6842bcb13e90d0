"""The files of a results folder. Any of them may be packed, as NAME.gz or NAME.xz."""

import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from narrowbench.reports.results.errors import ReportError

RUN_FILE = "run.jsonl"
XZ = ".xz"
_OPENERS: dict[str, Callable[[Path, str], Any]] = {".gz": gzip.open, XZ: lzma.open}


def forms(name: str) -> list[str]:
    """The plain one comes first."""
    return [name, *(name + suffix for suffix in _OPENERS)]


def matching(folder: Path, pattern: str) -> list[Path]:
    """In any form. macOS leaves "._name" files in archives, which are passed over."""
    files = (file for form in forms(pattern) for file in folder.glob(form))
    return sorted(file for file in files if not file.name.startswith("."))


def any_form(path: Path) -> Path:
    """The plain file, unless only a packed one exists."""
    return next(filter(Path.exists, map(path.with_name, forms(path.name))), path)


def run_file(folder: Path) -> Path:
    return any_form(folder / RUN_FILE)


def run_folders(parent: Path) -> list[Path]:
    """At any depth."""
    return sorted({file.parent for file in matching(parent, f"**/{RUN_FILE}")})


def plain_name(file: Path) -> str:
    return file.stem if file.suffix in _OPENERS else file.name


@contextmanager
def open_bytes(file: Path) -> Iterator[IO[bytes]]:
    try:
        # gzip would read it as an empty text, and its rows would seem never to have run.
        if file.suffix in _OPENERS and not file.stat().st_size:
            raise EOFError("it is empty")
        with _OPENERS.get(file.suffix, open)(file, "rb") as stream:
            yield stream
    except (gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError) as error:
        kind = "an xz" if file.suffix == XZ else "a gzip"
        raise ReportError(f"{file} is cut off or is not {kind} file: {error}") from error
