"""Fetch one pinned file."""

import hashlib
from pathlib import Path

import requests

from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import SetupError
from narrowbench.reports.results.writing import write_whole

_TIMEOUTS_S = 5, 60  # To connect, and for each read.


def download_root() -> Path:
    return paths.cache_root() / "downloads"


def has_digest(file: Path, sha256: str) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == sha256


def fetch(url: str, sha256: str, file: Path) -> None:
    """Make `file` hold the bytes that have this hash, or raise and leave it as it was."""
    if has_digest(file, sha256):
        return
    try:
        response = requests.get(url, timeout=_TIMEOUTS_S)
        response.raise_for_status()
    except requests.RequestException as error:
        # Its own text has the URL, which may hold a token.
        answer = error.response
        cause = type(error).__name__ if answer is None else f"status {answer.status_code}"
        raise SetupError(f"{file.name} could not be fetched ({cause})") from error
    store(response.content, sha256, file)


def store(data: bytes, sha256: str, file: Path) -> None:
    if hashlib.sha256(data).hexdigest() != sha256:
        raise SetupError(f"{file.name} does not have its pinned hash")
    write_whole(file, data)
