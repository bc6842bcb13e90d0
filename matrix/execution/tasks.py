"""Have a worker do something other than measure."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from narrowbench.harness.records import jsonl
from narrowbench.harness.records.job import EVENTS_FILE, TASK_FILE, Task
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.catalog.environments.locks import read_lock
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix
from narrowbench.matrix.execution.gpus import claim
from narrowbench.matrix.execution.launching import last_words, open_launch, read_log
from narrowbench.matrix.runners import HostGpu, Installation, Launch, Runner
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
    """`function` is an address, and yields the records. `prefix` is a program to run it under."""
    installation = installation or runner.install(stage, terminal.say)
    with claim(gpu, terminal.say), open_launch(stage, installation, gpu) as launch:
        write_task(runner, launch, function, arguments)
        worker = runner.start(replace(launch, prefix=prefix))
        try:
            ending = worker.wait(timeout_s) or f"no result within {timeout_s:g} s"
        finally:
            worker.stop()
        return answer_of(launch, str(ending))


def write_task(runner: Runner, launch: Launch, function: str, arguments: dict[str, Any]) -> None:
    jit_cache = runner.jit_cache_seen_by_worker(launch.jit_cache)
    task = Task(function=function, arguments=arguments, jit_cache=jit_cache)
    jsonl.append(launch.exchange / TASK_FILE, task)


def answer_of(launch: Launch, ending: str) -> Answer:
    """Of a worker that has stopped."""
    log = read_log(launch.log)
    answer = (launch.exchange / EVENTS_FILE).read_text(encoding="utf-8")
    if not answer.endswith("\n"):
        raise WorkerFailedError(ending, log)
    return Answer(json.loads(answer), log, launch.exchange)
