"""Have a worker do something other than measure."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowbench.harness.records.host_capacity import process_capacity
from narrowbench.harness.records.job import TASK_FILE, Task
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.catalog.environments.locks import read_lock
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix
from narrowbench.matrix.execution.gpus import claim
from narrowbench.matrix.execution.worker import WorkerProcess, WorkerSite, last_words
from narrowbench.matrix.runners import HostGpu, Installation, Runner
from narrowbench.matrix.runners.choice import choose_runners, parse_interpreters

_TIMEOUT_S = 3600


class WorkerFailedError(SetupError):
    def __init__(self, ending: str, log: str) -> None:
        super().__init__(f"the worker ended with {ending}{last_words(log)}")
        self.log = log


@dataclass(frozen=True)
class Answer:
    records: list[Any]
    log: str
    folder: Path  # Where the function ran. It lasts as long as the stage.


def task_runners(
    matrix: Matrix, envs: list[Environment], kind: str, pythons: list[str]
) -> dict[str, Runner]:
    interpreters = parse_interpreters(pythons, kind, matrix.full_name, envs)
    locks = {env.name: read_lock(env) for env in envs}
    kind = "venv" if kind == "auto" else kind
    return choose_runners(kind, locks, interpreters, None, terminal.say)


def run_task(
    runner: Runner,
    stage: Path,
    function: str,
    arguments: dict[str, Any],
    *,
    gpu: HostGpu | None = None,
    prefix: Sequence[str] = (),
    timeout_s: float = _TIMEOUT_S,
    installation: Installation | None = None,
) -> Answer:
    """Call a function in a worker. `function` is an address, and yields the records.

    `prefix` is a program to run it under, such as a profiler, which is done when the process is.
    """
    site = WorkerSite(runner, installation or runner.install(stage, terminal.say), stage, gpu)
    records = task_records(site, function, arguments)
    with claim(gpu, terminal.say), closing(WorkerProcess(site, records, prefix=prefix)) as worker:
        worker.has_ended(timeout_s)
        return _answer(worker, worker.read(0), timeout_s)


def run_tasks(
    runner: Runner, stage: Path, function: str, calls: list[dict[str, Any]], bytes_each: int
) -> Iterator[Answer]:
    """Call a function with each set of arguments, in as many workers at once as fit. No GPU."""
    site = WorkerSite(runner, runner.install(stage, terminal.say), stage, None)
    at_once = max(process_capacity(bytes_each), 1)
    for first in range(0, len(calls), at_once):
        with ExitStack() as stack:
            jobs = (task_records(site, function, call) for call in calls[first : first + at_once])
            for worker in [stack.enter_context(closing(WorkerProcess(site, x))) for x in jobs]:
                worker.has_ended(_TIMEOUT_S)
                yield _answer(worker, worker.read(0), _TIMEOUT_S)


def task_records(site: WorkerSite, function: str, arguments: dict[str, Any]) -> dict[str, Task]:
    return {TASK_FILE: Task(function=function, arguments=arguments, jit_cache=site.jit_cache)}


def _answer(worker: WorkerProcess, line: bytes | None, timeout_s: float) -> Answer:
    worker.stop()  # An engine would take seconds to shut itself down.
    if line is None:
        ending = worker.ending or f"no result within {timeout_s:g} s"
        raise WorkerFailedError(str(ending), worker.log)
    return Answer(json.loads(line), worker.log, worker.folder)
