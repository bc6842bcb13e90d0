"""Tasks that get ready side by side, and then have the machine to themselves, one at a time."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from narrowbench.harness.records.job import EVENTS_FILE, STANDBY_FILE, WAITING_FILE
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.workspace import holding
from narrowbench.matrix.execution.gpus import claim
from narrowbench.matrix.execution.launching import open_launch
from narrowbench.matrix.execution.standby import Sleeper
from narrowbench.matrix.execution.tasks import Answer, WorkerFailedError, answer_of, write_task
from narrowbench.matrix.runners import HostGpu, Installation, Runner

_POLL_S = 0.1


def run_in_turn(
    runner: Runner,
    stage: Path,
    function: str,
    every: list[dict[str, Any]],
    *,
    gpu: HostGpu | None,
    timeout_s: float,
) -> Iterator[Answer | WorkerFailedError]:
    """One worker for each set of arguments. `function` calls `await_turn` once it is ready."""
    installation = runner.install(stage, terminal.say)
    with claim(gpu, terminal.say), ExitStack() as stack:
        sleepers = [
            stack.enter_context(closing(_start(runner, installation, stage, gpu, function, own)))
            for own in every
        ]
        started = time.monotonic()
        faults = [_await(own, WAITING_FILE, started, timeout_s) for own in sleepers]
        for sleeper, fault in zip(sleepers, faults, strict=True):
            sleeper.lock.close()
            ending = fault or _await(sleeper, EVENTS_FILE, time.monotonic(), timeout_s)
            # An engine takes seconds to shut itself down.
            sleeper.worker.stop()
            try:
                yield answer_of(sleeper.launch, str(ending))
            except WorkerFailedError as error:
                yield error


def _start(
    runner: Runner,
    installation: Installation,
    stage: Path,
    gpu: HostGpu | None,
    function: str,
    arguments: dict[str, Any],
) -> Sleeper:
    with ExitStack() as lease, ExitStack() as lock:
        launch = lease.enter_context(open_launch(stage, installation, gpu))
        write_task(runner, launch, function, arguments)
        lock.enter_context(holding(launch.exchange / STANDBY_FILE))
        return Sleeper(launch, runner.start(launch), lock.pop_all(), lease.pop_all())


def _await(sleeper: Sleeper, name: str, since: float, timeout_s: float) -> str | None:
    """Wait until the worker has written this file. If it does not, stop it and say why."""
    file = sleeper.launch.exchange / name
    while not (file.read_bytes().endswith(b"\n") if name == EVENTS_FILE else file.exists()):
        if ending := sleeper.worker.wait(_POLL_S):
            return str(ending)
        if time.monotonic() - since > timeout_s:
            sleeper.worker.stop()
            return f"no result within {timeout_s:g} s"
    return None
