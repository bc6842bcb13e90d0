"""The files of a results folder. Any of them may be packed, as NAME.gz or NAME.xz."""

import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from narrowbench.harness.records.text import harmless
from narrowbench.reports.results.errors import ReportError

RUN_FILE = "run.jsonl"
XZ = ".xz"
_OPENERS: dict[str, Callable[[Path, str], Any]] = {".gz": gzip.open, XZ: lzma.open}


# In JSON: an escaped backslash, or a character that a terminal acts on, escaped or not.
_ACTIVE = re.compile(
    r"\\\\|(\\[bf]|\\r(?!\\n)|\\u(?:000[0-8b-f]|001.|007f|00[89].|202[a-e]|206[6-9])"
    r"|[\x7f-\x9f\u202a-\u202e\u2066-\u2069])",
    re.IGNORECASE,
)


def inert(json_text: str) -> str:
    """Spell out each control character in the strings of some JSON, so that no output has one."""

    def spelt(found: re.Match[str]) -> str:
        try:
            return json.dumps(harmless(json.loads(f'"{found[1]}"')))[1:-1] if found[1] else found[0]
        except ValueError:  # The parser will name it.
            return found[0]

    is_plain = json_text.isascii() and "\\" not in json_text and "\x7f" not in json_text
    return json_text if is_plain else _ACTIVE.sub(spelt, json_text)


def is_packed(file: Path) -> bool:
    return file.suffix in _OPENERS


def require_usual_packing(file: Path) -> None:
    """Raise if a packed file unpacks to far more than results do: 60 times its size at most."""
    limit = max(32 << 20, 100 * file.stat().st_size)
    with open_bytes(file) as stream:
        if stream.seek(limit + 1) > limit:
            raise ReportError(
                f"{file} unpacks to over {limit >> 20} MiB, which is far more than results of its "
                "size do; if you trust it, unpack it yourself"
            )


def forms(name: str) -> list[str]:
    """Give a file's plain name, and then its packed ones."""
    return [name, *(name + suffix for suffix in _OPENERS)]


def matching(folder: Path, pattern: str) -> list[Path]:
    """Find the files that match a pattern, plain or packed.

    macOS leaves "._name" files in archives, which are passed over.
    """
    files = (file for form in forms(pattern) for file in folder.glob(form))
    return sorted(file for file in files if not file.name.startswith("."))


def any_form(path: Path) -> Path:
    """Give the plain file, unless only a packed one exists."""
    return next(filter(Path.exists, map(path.with_name, forms(path.name))), path)


def run_file(folder: Path) -> Path:
    return any_form(folder / RUN_FILE)


def run_folders(parent: Path) -> list[Path]:
    """Find the results folders under `parent`, at any depth."""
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
