"""Keep host names, user names and paths out of stored text, so that results can be published."""

import contextlib
import getpass
import os
import re
import socket
from pathlib import Path

from narrowbench.matrix.base.package_index import URL_VARIABLE

_URL_HOST = re.compile(r"\b([a-z][a-z0-9+.-]{1,15}://)[^\s/'\"]+")
# An absolute path starts a word, or follows a compiler's -I or -L, or file://.
_ROOT = r"(?:(?<![\w./>])|(?<=-[IL])|(?<=file://))/"
_FOLDER = r"(?:[^\s/'\":,;()]+/+)"
_SITE_PACKAGES = re.compile(rf"{_ROOT}{_FOLDER}*(?:site|dist)-packages/")
_FOLDERS = re.compile(rf"{_ROOT}{_FOLDER}+")
_GPU_UUID = re.compile(r"\b(GPU|MIG)-[0-9a-f]{8}-[0-9a-f-]+")
# These identify nobody, and are ordinary words in error messages.
_GENERIC_NAMES = {"", "root", "user", "localhost"}


def scrub(text: str) -> str:
    if len(home := str(Path.home())) > 1:
        text = re.sub(rf"{re.escape(home)}(?![\w-])", "/<home>", text)
    text = _without_index(text)
    text = _URL_HOST.sub(r"\1<host>", text)
    text = _SITE_PACKAGES.sub("<site>/", text)
    text = _FOLDERS.sub("<path>/", text)
    text = _GPU_UUID.sub(r"\1-<uuid>", text)
    for name, placeholder in _names().items():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", placeholder, text)
    return text


def _without_index(text: str) -> str:
    """Replace the private index's host and path with "<index>".

    Installers name an index's host without its scheme too, and its path may be a token.
    """
    parts = re.match(
        r"\w+://(?:.*@)?([^/:]+)[^/]*(.*?)/*$", os.environ.get(URL_VARIABLE, "").strip()
    )
    if parts is None:
        return text
    host, path = map(re.escape, parts.groups())
    return re.sub(
        rf"(?<![\w.-]){host}(:\d+)?({path})?(?![\w-])|{path or '(?!)'}(?=/)", "<index>", text
    )


def _names() -> dict[str, str]:
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # A UID with no passwd entry has no name.
        names[getpass.getuser()] = "<user>"
    return {name: placeholder for name, placeholder in names.items() if name not in _GENERIC_NAMES}
