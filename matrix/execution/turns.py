"""Tasks that get ready side by side, and then have the machine to themselves, one at a time."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from narrowbench.harness.records.job import EVENTS_FILE, WAITING_FILE
from narrowbench.matrix.base import terminal
from narrowbench.matrix.execution.gpus import claim
from narrowbench.matrix.execution.standby import Sleeper, start_sleeper
from narrowbench.matrix.execution.tasks import Answer, WorkerFailedError, answer_of, write_task
from narrowbench.matrix.runners import HostGpu, Installation, Runner

_POLL_S = 0.1


def run_in_turn(
    runner: Runner,
    installation: Installation,
    stage: Path,
    function: str,
    every: list[dict[str, Any]],
    *,
    gpu: HostGpu | None,
    timeout_s: float,
) -> Iterator[Answer | WorkerFailedError]:
    """One worker for each set of arguments. `function` calls `await_turn` once it is ready."""
    with claim(gpu, terminal.say), ExitStack() as stack:
        briefs = (partial(write_task, runner, function=function, arguments=own) for own in every)
        sleepers = [
            stack.enter_context(closing(start_sleeper(runner, stage, installation, gpu, brief)))
            for brief in briefs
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
