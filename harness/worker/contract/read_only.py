"""Treat the installed packages as read-only, as they are in an image, even for root."""

import errno
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# By audit event, the argument that names what is written.
_WRITTEN = {"open": 0, "os.mkdir": 0, "os.link": 1, "os.rename": 1, "os.symlink": 1}


def forbid_writes(folders: Iterable[str]) -> None:
    """Make every write under these folders fail.

    This lasts as long as the process, and sees only what Python code does.
    """
    roots = {Path(folder).resolve() for folder in folders}

    def refuse(event: str, args: tuple[Any, ...]) -> None:
        if event not in _WRITTEN or isinstance(name := args[_WRITTEN[event]], int):
            return
        if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            return
        path = Path(os.fsdecode(name))
        folder = path.parent.resolve()
        # Python goes on without its bytecode, but slowly.
        if "__pycache__" not in path.parts and any(map(folder.is_relative_to, roots)):
            raise OSError(errno.EROFS, "an installed package must not be written to", str(path))

    sys.addaudithook(refuse)
