"""Start workers side by side, since importing an engine can take longer than measuring it.

Each is still a fresh process. None is timed until all have gone to sleep.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from narrowbench.harness.records import jsonl
from narrowbench.harness.records.host_capacity import process_capacity
from narrowbench.harness.records.job import STANDBY_FILE, WAITING_FILE, Standby
from narrowbench.matrix.base.errors import SetupError, StoppedError
from narrowbench.matrix.base.workspace import holding
from narrowbench.matrix.execution.launching import START_TIMEOUT_S, open_launch
from narrowbench.matrix.runners import HostGpu, Installation, Launch, Runner, Worker

# An engine's imports take a quarter of this. The rest is left for whoever is being timed.
_HOST_BYTES_EACH = 8 << 30
_POLL_S = 0.05


def wave_size(jobs: int | None, gpus: int) -> int:
    return max(1, process_capacity(_HOST_BYTES_EACH) // gpus if jobs is None else jobs)


@dataclass(frozen=True)
class Sleeper:
    launch: Launch
    worker: Worker
    lock: ExitStack  # Closing it wakes the worker.
    lease: ExitStack  # Closing it ends the worker.

    @property
    def is_waiting(self) -> bool:
        return (self.launch.exchange / WAITING_FILE).exists() and not self.worker.wait(_POLL_S)

    def close(self) -> None:
        with self.lock, self.lease:
            self.worker.stop()


def start_sleeper(
    runner: Runner,
    stage: Path,
    installation: Installation,
    gpu: HostGpu | None,
    brief: Callable[[Launch], None],
) -> Sleeper:
    """`brief` writes what the worker is to do before it sleeps."""
    with ExitStack() as lease, ExitStack() as lock:
        launch = lease.enter_context(open_launch(stage, installation, gpu))
        brief(launch)
        lock.enter_context(holding(launch.exchange / STANDBY_FILE))
        return Sleeper(launch, runner.start(launch), lock.pop_all(), lease.pop_all())


class Sleepers:
    """One GPU's workers that have no job yet."""

    def __init__(self, stage: Path, gpu: HostGpu | None) -> None:
        self._stage, self._gpu = stage, gpu
        self._by_env: dict[str, list[Sleeper]] = defaultdict(list)

    def start(
        self, env: str, runner: Runner, installation: Installation, addresses: list[str]
    ) -> None:
        def brief(launch: Launch) -> None:
            standby = Standby(
                addresses=addresses,
                capability=self._gpu.capability if self._gpu else None,
                jit_cache=runner.jit_cache_seen_by_worker(launch.jit_cache),
            )
            jsonl.append(launch.exchange / STANDBY_FILE, standby)

        # The worker that is started in its turn meets the same fault, and reports it.
        with suppress(SetupError):
            sleeper = start_sleeper(runner, self._stage, installation, self._gpu, brief)
            self._by_env[env].append(sleeper)

    def counts(self) -> Counter[str]:
        return Counter({env: len(own) for env, own in self._by_env.items()})

    def await_quiet(self, stop: threading.Event) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        for own in self._by_env.values():
            for sleeper in list(own):
                while not (sleeper.is_waiting or sleeper.worker.wait(_POLL_S)):
                    if stop.is_set():
                        raise StoppedError
                    if time.monotonic() > deadline:
                        break
                if not sleeper.is_waiting:
                    own.remove(sleeper)
                    sleeper.close()

    @contextmanager
    def taken(self, env: str) -> Iterator[Sleeper | None]:
        """Whoever gets one must stop its worker."""
        own = self._by_env[env]
        while own and not own[0].is_waiting:
            own.pop(0).close()
        if not own:
            yield None
            return
        sleeper = own.pop(0)
        with sleeper.lock, sleeper.lease:
            yield sleeper

    def close(self) -> None:
        with ExitStack() as stack:
            while self._by_env:
                for sleeper in self._by_env.popitem()[1]:
                    stack.enter_context(closing(sleeper))
