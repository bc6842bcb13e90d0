"""Drive one worker process. `run`, `contract`, `tune` and `advise` all start theirs through this.

The host and the worker share a folder. The host writes records there, and reads lines of events.
"""

import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowbench.harness.records import jsonl
from narrowbench.harness.records.job import EVENTS_FILE, LEASE_FILE, STANDBY_FILE, WAITING_FILE
from narrowbench.harness.records.text import harmless
from narrowbench.matrix.base.workspace import holding
from narrowbench.matrix.runners import Ending, HostGpu, Installation, Launch, Runner

# Importing torch from a cold network disk can take this long, whatever a cell is allowed.
START_TIMEOUT_S = 300.0
# Asking a container's engine is slow, so it is asked at the first of these paces only.
_POLL_S, _EAGER_POLL_S = 0.2, 0.005
# torch 2.16 prints these for every trace. Its switch for them would hide CUPTI's errors too.
_PROFILER_MARKS = re.compile(r"^USDT:.* profiler_(start|stop)\n", re.MULTILINE)


@dataclass(frozen=True)
class WorkerSite:
    """Where a worker runs."""

    runner: Runner
    installation: Installation
    stage: Path  # The copy of the harness.
    gpu: HostGpu | None

    @property
    def jit_cache(self) -> str:
        """Give the JIT cache's path as a worker sees it."""
        return self.runner.jit_cache_seen_by_worker(self.installation.jit_cache(self.gpu))


class WorkerProcess:
    """A running worker. It ends itself if it is closed, or if the host dies."""

    def __init__(
        self,
        site: WorkerSite,
        records: Mapping[str, Any],
        *,
        is_held: bool = False,
        prefix: Sequence[str] = (),
    ) -> None:
        """Start it with these records, by file name. A held one gets ready, and awaits `release`.

        `prefix` is a program to run it under.
        """
        jit_cache = site.installation.jit_cache(site.gpu)
        jit_cache.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="job-", dir=site.stage.parent))
        self.ending: Ending | None = None
        self._log, self._partial, self._is_stopped = self.folder / "log", b"", False
        for file in (self._log, self.folder / EVENTS_FILE):
            file.touch()
        for name, record in records.items():
            self.send(name, record)
        downloads = site.installation.downloads
        launch = Launch(site.stage, self.folder, jit_cache, self._log, site.gpu, prefix, downloads)
        with ExitStack() as stack:
            self._hold = stack.enter_context(ExitStack())
            if is_held:
                self._hold.enter_context(holding(self.folder / STANDBY_FILE))
            stack.enter_context(holding(self.folder / LEASE_FILE))
            self._events = stack.enter_context((self.folder / EVENTS_FILE).open("rb"))
            self._worker = site.runner.start(launch)
            stack.callback(self.stop)
            self.close = stack.pop_all().close

    def send(self, name: str, record: Any) -> None:
        jsonl.append(self.folder / name, record, durable=False)

    def release(self) -> None:
        self._hold.close()

    @property
    def is_waiting(self) -> bool:
        """Tell whether it is ready, and waits to be released."""
        return (self.folder / WAITING_FILE).exists() and not self.has_ended(_POLL_S / 4)

    def has_ended(self, seconds: float = _POLL_S) -> bool:
        """Wait this long for it to end. One that we have stopped has no `ending` of its own."""
        if not (self.ending or self._is_stopped):
            self.ending = self._worker.wait(seconds)
        return self.ending is not None or self._is_stopped

    def read(
        self, timeout_s: float, *, eager_s: float = 0, meanwhile: Callable[[], None] | None = None
    ) -> bytes | None:
        """Give its next whole line, or None if it has ended or stays silent for `timeout_s`.

        For the first `eager_s`, a line is seen within milliseconds. `meanwhile` runs in a wait.
        """
        start, has_ended = time.monotonic(), bool(self.ending) or self._is_stopped
        while not (line := self._partial + self._events.readline()).endswith(b"\n"):
            self._partial, silent_s = line, time.monotonic() - start
            if has_ended or silent_s > timeout_s:
                return None
            if meanwhile:
                meanwhile()
            if silent_s < eager_s:
                time.sleep(_EAGER_POLL_S)
            else:
                has_ended = self.has_ended()
        self._partial = b""
        return line

    def stop(self) -> None:
        """Kill it and complete its log. The lines that it wrote can still be read."""
        if not self._is_stopped:
            self._is_stopped = True
            self._worker.stop()

    @property
    def log(self) -> str:
        return read_log(self._log)


def read_log(log: Path) -> str:
    return harmless(_PROFILER_MARKS.sub("", log.read_text(encoding="utf-8", errors="replace")))


def last_words(log: str) -> str:
    """Give the line most likely to name the cause. A fatal signal's stack dump follows it."""
    lines = log.rpartition("Fatal Python error")[0] if "Fatal Python error" in log else log
    last = lines.strip().rpartition("\n")[2]
    return f"; its last output was: {last}" if last else ""
