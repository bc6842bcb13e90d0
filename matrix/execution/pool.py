"""Start workers side by side, since importing an engine can take longer than measuring it.

Each is still a fresh process. None is released until all have got ready, so none disturbs a timing.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any

from narrowbench.harness.records.host_capacity import process_capacity
from narrowbench.matrix.base.errors import SetupError, StoppedError
from narrowbench.matrix.execution.worker import START_TIMEOUT_S, WorkerProcess, WorkerSite

# An engine's imports take a quarter of this. The rest is left for whoever is being timed.
_HOST_BYTES_EACH = 8 << 30
_POLL_S = 0.05


def pool_size(jobs: int | None, gpus: int = 1) -> int:
    """Give how many workers may start side by side for one GPU."""
    return max(1, process_capacity(_HOST_BYTES_EACH) // gpus if jobs is None else jobs)


class WorkerPool:
    """Held workers for one GPU. Those under one key can stand in for each other."""

    def __init__(self) -> None:
        self._held: dict[str, list[WorkerProcess]] = defaultdict(list)

    def start(self, key: str, site: WorkerSite, records: Mapping[str, Any]) -> WorkerProcess:
        self._held[key].append(WorkerProcess(site, records, is_held=True))
        return self._held[key][-1]

    def try_start(self, key: str, site: WorkerSite, records: Mapping[str, Any]) -> None:
        """Start one if that works. If not, the worker that takes its place reports the fault."""
        with suppress(SetupError):
            self.start(key, site, records)

    def await_ready(self, stop: threading.Event | None = None) -> None:
        """Wait until each worker waits or has ended. One that does neither in time is stopped."""
        deadline = time.monotonic() + START_TIMEOUT_S
        for worker in (worker for own in self._held.values() for worker in own):
            while not (worker.is_waiting or worker.has_ended(_POLL_S)):
                if stop and stop.is_set():
                    raise StoppedError
                if time.monotonic() > deadline:
                    worker.stop()

    def counts(self) -> Counter[str]:
        """Count the workers that wait, by their keys."""
        return Counter({key: sum(x.is_waiting for x in own) for key, own in self._held.items()})

    def take(self, key: str) -> WorkerProcess | None:
        """Give a worker that waits, if there is one. The caller must release and close it."""
        own = self._held[key]
        while own and not own[0].is_waiting:
            own.pop(0).close()
        return own.pop(0) if own else None

    def close(self) -> None:
        with ExitStack() as stack:
            while self._held:
                for worker in self._held.popitem()[1]:
                    stack.enter_context(closing(worker))
