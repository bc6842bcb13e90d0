"""The folders that the host shares with workers."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from narrowbench.harness.records.job import EVENTS_FILE, LEASE_FILE
from narrowbench.harness.records.text import harmless
from narrowbench.matrix.base.workspace import holding
from narrowbench.matrix.runners import HostGpu, Installation, Launch

# Importing torch from a cold network disk can take this long, whatever a cell is allowed.
START_TIMEOUT_S = 300.0
# torch 2.16 prints these for every trace. Its switch for them would hide CUPTI's errors too.
_PROFILER_MARKS = re.compile(r"^USDT:.* profiler_(start|stop)\n", re.MULTILINE)


@contextmanager
def open_launch(stage: Path, installation: Installation, gpu: HostGpu | None) -> Iterator[Launch]:
    """A worker that is started in this block ends itself when the block does."""
    jit_cache = installation.jit_cache(gpu)
    jit_cache.mkdir(parents=True, exist_ok=True)
    exchange = Path(tempfile.mkdtemp(prefix="job-", dir=stage.parent))
    launch = Launch(
        stage, exchange, jit_cache, exchange / "log", gpu, downloads=installation.downloads
    )
    (exchange / EVENTS_FILE).touch()
    launch.log.touch()
    with holding(exchange / LEASE_FILE):
        yield launch


def read_log(log: Path) -> str:
    return harmless(_PROFILER_MARKS.sub("", log.read_text(encoding="utf-8", errors="replace")))


def last_words(log: str) -> str:
    """The line most likely to name the cause. A fatal signal's stack dump follows that line."""
    lines = log.rpartition("Fatal Python error")[0] if "Fatal Python error" in log else log
    last = lines.strip().rpartition("\n")[2]
    return f"; its last output was: {last}" if last else ""
