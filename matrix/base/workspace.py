"""Scratch folders. One that a killed command left behind is cleared by the next."""

import contextlib
import fcntl
import hashlib
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from narrowbench.matrix.base import paths

_OWNER_FILE = "owner"
# A folder this young may not have been locked yet.
_GRACE_S = 10


@contextmanager
def workspace() -> Iterator[Path]:
    """Give the place for the staged harness. Its parent is private, and is removed at the end."""
    # Not under /tmp, which some Docker installations cannot mount.
    parent = paths.cache_root() / "work"
    parent.mkdir(parents=True, exist_ok=True)
    # A cluster shares the cache, and its file locks may hold within one node only.
    prefix = f"{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}-"
    for old in parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            if time.time() - old.stat().st_mtime > _GRACE_S and is_abandoned(old / _OWNER_FILE):
                shutil.rmtree(old)
    with (
        signals_interrupt(),
        tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as name,
        holding(Path(name, _OWNER_FILE)),
    ):
        yield Path(name, "stage")


@contextmanager
def holding(path: Path) -> Iterator[None]:
    """Lock a file, waiting for it if need be. The lock ends with this process, however it ends."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def is_abandoned(path: Path) -> bool:
    """Tell whether nobody is `holding` the file. Another user's is never abandoned."""
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


@contextmanager
def signals_interrupt() -> Iterator[None]:
    """Clean up after a scheduler's SIGTERM or a closed terminal just as after Ctrl-C."""
    # A signal that is being ignored, as under nohup, stays so.
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
