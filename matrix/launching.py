"""The folders that the host shares with workers."""

import fcntl
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.records.job import EVENTS_FILE, LEASE_FILE
from matrix import paths
from matrix.gpus import HostGpu
from matrix.runners import Installation, Launch


@contextmanager
def workspace() -> Iterator[Path]:
    """Give the place for the staged harness. It is removed at the end, even after a signal."""
    # Not under /tmp, which some Docker installations cannot mount.
    parent = paths.cache_root() / "work"
    parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder,
        _signals_interrupt(),
    ):
        yield Path(folder, "stage")


@contextmanager
def open_launch(stage: Path, installation: Installation, gpu: HostGpu | None) -> Iterator[Launch]:
    """A worker that is started in this block ends itself when the block does."""
    jit_cache = installation.jit_cache(gpu)
    jit_cache.mkdir(parents=True, exist_ok=True)
    exchange = Path(tempfile.mkdtemp(prefix="job-", dir=stage.parent))
    launch = Launch(stage, exchange, jit_cache, exchange / "log", gpu)
    (exchange / EVENTS_FILE).touch()
    launch.log.touch()
    with (exchange / LEASE_FILE).open("w") as lease:
        fcntl.flock(lease, fcntl.LOCK_EX)
        yield launch


def last_words(log: str) -> str:
    """The line most likely to name the cause. A fatal signal's stack dump follows that line."""
    lines = log.rpartition("Fatal Python error")[0] if "Fatal Python error" in log else log
    last = lines.strip().rpartition("\n")[2]
    return f"; its last output was: {last}" if last else ""


@contextmanager
def _signals_interrupt() -> Iterator[None]:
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
