"""The files of a results folder. Any of them may be gzipped, as NAME.gz."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from narrowbench.reports.results.errors import ReportError

RUN_FILE = "run.jsonl"
GZIP = ".gz"


def matching(folder: Path, pattern: str) -> list[Path]:
    """In either form. macOS leaves "._name" files in archives, which are passed over."""
    files = [*folder.glob(pattern), *folder.glob(pattern + GZIP)]
    return sorted(file for file in files if not file.name.startswith("."))


def either_form(path: Path) -> Path:
    """The gzipped file, if only that one exists."""
    packed = path.with_name(path.name + GZIP)
    return packed if packed.exists() and not path.exists() else path


def run_file(folder: Path) -> Path:
    return either_form(folder / RUN_FILE)


def run_folders(parent: Path) -> list[Path]:
    """At any depth."""
    return sorted({file.parent for file in matching(parent, f"**/{RUN_FILE}")})


def plain_name(file: Path) -> str:
    return file.name.removesuffix(GZIP)


@contextmanager
def open_bytes(file: Path) -> Iterator[IO[bytes]]:
    try:
        # gzip would read it as an empty text, and its rows would seem never to have run.
        if file.suffix == GZIP and not file.stat().st_size:
            raise EOFError("it is empty")
        with (gzip.open if file.suffix == GZIP else open)(file, "rb") as stream:
            yield cast(IO[bytes], stream)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ReportError(f"{file} is cut off or is not a gzip file: {error}") from error
