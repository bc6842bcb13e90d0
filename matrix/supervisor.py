"""Drive workers through one environment's cells, so that a crash or a hang costs one cell."""

import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, BinaryIO

from pydantic import Field, TypeAdapter

from harness.records import jsonl
from harness.records.cells import Cell
from harness.records.job import (
    EVENTS_FILE,
    JOB_FILE,
    Began,
    Compiling,
    Event,
    Finished,
    Job,
    Ready,
    StartFailed,
)
from harness.records.results import Measurement, Process, Run, Status
from matrix.commands import Echo
from matrix.config import Environment, Matrix
from matrix.errors import SetupError
from matrix.evidence import read_evidence
from matrix.gpus import HostGpu
from matrix.launching import last_words, open_launch
from matrix.locks import Lock
from matrix.privacy import scrub
from matrix.runners import Installation, Launch, Runner, Worker
from matrix.store import Store

_POLL_S = 0.2
# Importing torch from a cold network disk can take this long, whatever a cell is allowed.
_START_TIMEOUT_S = 300.0
_REASON_LIMIT = 2000
_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


@dataclass(frozen=True, kw_only=True)
class Context:
    """What every environment of a run shares."""

    run: Run
    matrix: Matrix
    store: Store
    stage: Path
    gpu: HostGpu | None
    timeout_s: float
    compile_jobs: int | None
    on_row: Callable[[Measurement], None]
    on_compiling: Callable[[int, int], None]
    echo: Echo


class Supervisor:
    def __init__(self, context: Context, env: Environment, lock: Lock, runner: Runner) -> None:
        self._context, self._env, self._lock, self._runner = context, env.name, lock, runner
        self._evidence = read_evidence(env)
        self._pending: deque[Cell] = deque()
        self._installation = Installation("")
        self._failure: str | None = None
        # The state of the current worker.
        self._process: str | None = None
        self._in_flight: Measurement | None = None
        self._retired = False

    def run(self, cells: Iterable[Cell]) -> str | None:
        """Store a row for each cell, from fresh processes. Say why if the environment fails."""
        self._pending.extend(cells)
        failed_before = self._failure
        try:
            if not (self._installation.identity or failed_before):
                self._installation = self._runner.install(self._context.stage, self._context.echo)
            while self._pending and not failed_before:
                self._run_worker()
        except SetupError as error:
            self._failure = str(error)
        self._process = self._in_flight = None
        while self._pending:
            self._fail_next("error", str(self._failure))
        return None if failed_before else self._failure

    def _run_worker(self) -> None:
        self._process, self._in_flight, self._retired = None, None, False
        with self._launch() as launch, (launch.exchange / EVENTS_FILE).open("rb") as file:
            events = _EventReader(file)
            worker = self._runner.start(launch)
            try:
                ending = self._watch(worker, events)
            finally:
                try:
                    worker.stop()
                finally:
                    log = launch.log.read_text(encoding="utf-8", errors="replace")
                    self._context.store.add_log(self._env, log)
                    # A cell that finished just before an interrupt or the deadline is kept.
                    late = self._handle_all(events)

        last = last_words(log)
        if self._process is None:
            cause = f"ended with {ending}" if ending else "did not answer"
            raise SetupError(f"the worker {cause} before it was ready{last}")
        if self._retired or not self._pending:
            return
        if ending:
            self._fail_next("error", f"the worker ended with {ending}{last}")
        elif not late:
            limit = self._context.timeout_s
            self._fail_next("timeout", f"no result within {limit:g} s; --timeout sets the limit")

    @contextmanager
    def _launch(self) -> Iterator[Launch]:
        context = self._context
        with open_launch(context.stage, self._installation, context.gpu) as launch:
            job = Job(
                run=context.run.run,
                device=context.run.device,
                cells=list(self._pending),
                adapters=context.matrix.adapters(self._pending),
                jit_cache=self._runner.jit_cache_seen_by_worker(launch.jit_cache),
                method=context.run.method,
                lift_gates=context.run.lift_gates,
                compile_jobs=context.compile_jobs,
                timeout_s=context.timeout_s,
                harness_digest=context.run.harness_digest,
            )
            jsonl.append(launch.exchange / JOB_FILE, job)
            yield launch

    def _watch(self, worker: Worker, events: "_EventReader") -> str | None:
        """Give how the worker ended, or None if it was still running when we stopped waiting."""
        deadline = time.monotonic() + max(_START_TIMEOUT_S, self._context.timeout_s)
        while self._pending and not self._retired and time.monotonic() < deadline:
            ending = worker.wait(_POLL_S)
            if self._handle_all(events):
                deadline = time.monotonic() + self._context.timeout_s
            if ending:
                return ending
        return None

    def _handle_all(self, events: "_EventReader") -> bool:
        """Act on new events, and say whether the worker has moved on to another cell."""
        moved_on = False
        for event in events:
            match event:
                case StartFailed():
                    raise SetupError(event.reason)
                case Ready():
                    self._store_process(event)
                case Compiling():
                    self._context.on_compiling(event.done, event.total)
                case Began():
                    self._in_flight = event.row
                case Finished():
                    self._retired = event.retiring
                    self._store_next(event.row)
            moved_on |= not isinstance(event, Began)
        return moved_on

    def _store_process(self, ready: Ready) -> None:
        self._process = uuid.uuid4().hex[:12]
        self._context.store.add(
            Process(
                run=self._context.run.run,
                process=self._process,
                env=self._env,
                runner=self._runner.kind,
                image_id=self._installation.image_id,
                lock_digest=self._lock.digest,
                gpu=ready.gpu,
                python=ready.markers["python_full_version"],
                cuda=ready.cuda,
                nvcc=ready.nvcc,
                packages=ready.packages,
                lock_differences=self._lock.differences(ready.packages, ready.markers),
            )
        )

    def _fail_next(self, status: Status, reason: str) -> None:
        run = self._context.run
        row = self._in_flight or Measurement.pending(self._pending[0], run.method, run.run)
        self._store_next(replace(row, status=status, reason=reason))

    def _store_next(self, row: Measurement) -> None:
        self._pending.popleft()
        self._in_flight = None
        row = self._with_evidence(replace(row, reason=row.reason and _shortened(scrub(row.reason))))
        row = replace(row, process=self._process)
        self._context.store.add(row)
        self._context.on_row(row)

    def _with_evidence(self, row: Measurement) -> Measurement:
        gpu = self._context.gpu
        level = self._evidence.level(row.op, row.impl, gpu.capability if gpu else None)
        if gpu and row.status == "ok":
            level = "hardware"  # It has just passed there.
        reason = row.reason
        if gpu and row.status == "wrong" and level != "hardware":
            reason = (
                f"{reason}. This adapter is not yet proven on compute capability "
                f"{gpu.capability}, so the fault may be narrowbench's."
            )
        return replace(row, evidence=level, reason=reason)


class _EventReader:
    """Iterates over the events that are complete so far."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._partial = file, b""

    def __iter__(self) -> Iterator[Event]:
        while line := self._file.readline():
            self._partial += line
            if line.endswith(b"\n"):
                whole, self._partial = self._partial, b""
                yield _EVENT.validate_json(whole)


def _shortened(reason: str) -> str:
    """Compiler errors run to pages, with the cause at either end. The log has it all."""
    half = _REASON_LIMIT // 2
    return reason if len(reason) <= _REASON_LIMIT else f"{reason[:half]} [...] {reason[-half:]}"
