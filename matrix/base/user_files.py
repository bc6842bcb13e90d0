"""Read the small text files that users write, however their editor saved them."""

import json
from pathlib import Path
from typing import Any

import pydantic_core

from narrowbench.matrix.base.errors import UsageError

MOST_BYTES = 16 << 20


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MOST_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB")
    return data


def read_text(path: Path) -> str:
    data = read_bytes(path)
    # Only titles and comments hold more than ASCII, so their encoding does not matter.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise UsageError(f"{path} is not text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, place: object) -> Any:
    """Parse a user's JSON. This parser refuses nesting past 200 levels."""
    try:
        return pydantic_core.from_json(text)
    except ValueError as error:
        raise UsageError(f"{place} is not JSON: {error}") from error
