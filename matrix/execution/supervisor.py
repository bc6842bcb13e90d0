"""Drive workers through one environment's cells, so that a crash or a hang costs one cell."""

import errno
import math
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from narrowbench.harness.records.cases import format_of
from narrowbench.harness.records.caveats import SCRIPT_FOLDER
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.compile_marks import mark_path
from narrowbench.harness.records.job import (
    JOB_FILE,
    STANDBY_FILE,
    Began,
    Compiling,
    Event,
    Finished,
    Job,
    Ready,
    Standby,
    StartFailed,
)
from narrowbench.harness.records.known_faults import known_fault
from narrowbench.harness.records.reasons import Reason
from narrowbench.harness.records.results import EvidenceLevel, Measurement, Process, Status
from narrowbench.harness.records.servers import ServerJob
from narrowbench.harness.records.text import harmless, without_middle
from narrowbench.matrix.base.errors import SetupError, StoppedError
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.catalog.environments.evidence import read_evidence
from narrowbench.matrix.catalog.environments.locks import Lock
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix
from narrowbench.matrix.execution.batches import batches
from narrowbench.matrix.execution.gpu_neighbours import Neighbours
from narrowbench.matrix.execution.pool import WorkerPool
from narrowbench.matrix.execution.progress import RunProgress
from narrowbench.matrix.execution.replay import replay_fields
from narrowbench.matrix.execution.store import Store
from narrowbench.matrix.execution.worker import (
    START_TIMEOUT_S,
    WorkerProcess,
    WorkerSite,
    last_words,
)
from narrowbench.matrix.planning.served_shapes import served_cells
from narrowbench.matrix.runners import Ending, HostGpu, Installation, Runner
from narrowbench.matrix.runners.kinds import IMAGE_RUNNERS

_REASON_LIMIT = 2000
_PROBE_BYTES = 1 << 16
_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


@dataclass(frozen=True, kw_only=True)
class Context:
    """What every environment and every GPU of a run shares."""

    matrix: Matrix
    store: Store
    stage: Path
    timeout_s: float
    compile_jobs: int | None
    workers: int
    seed: int
    progress: RunProgress
    stop: threading.Event


@dataclass(frozen=True)
class Setup:
    env: Environment
    lock: Lock
    runner: Runner
    installation: Installation | str  # Or why there is none.


class Supervisor:
    def __init__(
        self, context: Context, setup: Setup, gpu: HostGpu | None, pool: WorkerPool
    ) -> None:
        self._context, self._run, self._gpu = context, context.store.run, gpu
        self._pool = pool
        self._env, self._lock, self._runner = setup.env.name, setup.lock, setup.runner
        self._evidence = read_evidence(setup.env, setup.lock)
        self._neighbours = Neighbours(gpu if setup.runner.kind in IMAGE_RUNNERS else None)
        self._pending: deque[Cell] = deque()
        found = setup.installation
        self._installation = found if isinstance(found, Installation) else Installation("")
        self._site = WorkerSite(setup.runner, self._installation, context.stage, gpu)
        self._failure = found if isinstance(found, str) else None
        self._killed_by: Ending | None = None  # Of an earlier worker on the next cell.
        times = context.store.times
        # The cells that have passed, in any round.
        self._probed = {cell.key[:-1] for cell in context.store.run.plan if times.get(cell.key)}
        self._faults: dict[str, Reason] = {}
        # The state of the current worker.
        self._process: str | None = None
        self._in_flight: Measurement | None = None
        self._retired = False

    def prestart(self, cells: list[Cell]) -> None:
        """Start the worker that `run` will need. A user's file is never imported ahead."""
        matrix = self._context.matrix
        if own := [cell for cell in cells if not matrix.is_users(cell)]:
            self._prestart(self._env, list(matrix.adapters(own).values()))

    def prestart_for_user(self) -> None:
        """Start a worker that imports only torch and the harness, for any user's kernel."""
        self._prestart(f"{self._env} user", [])

    def prestart_server(self, cells: list[Cell]) -> None:
        """Start the server for these cells, and hold it before it touches the GPU."""
        if not self._failure:
            self._pool.try_start(server_key(cells), self._site, {JOB_FILE: self._job(cells)})

    def _prestart(self, key: str, addresses: list[str]) -> None:
        if not self._failure:
            capability, cache = self._gpu.capability if self._gpu else None, self._site.jit_cache
            standby = Standby(addresses=addresses, capability=capability, jit_cache=cache)
            self._pool.try_start(key, self._site, {STANDBY_FILE: standby})

    def precompile(self, cells: list[Cell], beside: int) -> None:
        """Fill the JIT caches, on a share of the cores. A failure shows later, in its own cell."""
        job = self._job(batches(cells, self._context.matrix)[0])
        jobs = job.compile_jobs and job.compile_jobs // beside
        job = replace(job, only_compiles=True, workers=job.workers * beside, compile_jobs=jobs)
        with suppress(SetupError), closing(WorkerProcess(self._site, {JOB_FILE: job})) as worker:
            # Each helper ends itself if a cell takes too long.
            while line := worker.read(math.inf, meanwhile=self._require_going_on):
                self._handle(line)

    def may_run(self, cell: Cell) -> bool:
        """Say whether a kernel may be for this GPU, as far as the contract check has shown."""
        capability = self._gpu.capability if self._gpu else None
        return self._evidence.may_run(cell.op, cell.impl, capability, format_of(cell.case))

    def uncompiled(self, cells: Iterable[Cell]) -> list[Cell]:
        """Give the built-in cells whose kernels the JIT cache may lack."""
        run, cache = self._run, self._installation.jit_cache(self._gpu)
        kernels = (cell for cell in cells if cell.role != "ceiling" and not cell.is_server)
        own = (cell for cell in kernels if not self._context.matrix.is_users(cell))
        marks = {mark_path(cache, run.harness_digest, run.lift_gates, cell): cell for cell in own}
        return [] if self._failure else [cell for mark, cell in marks.items() if not mark.exists()]

    def run(self, cells: Iterable[Cell]) -> str | None:
        """Store a row for each cell, from fresh processes. Say why if the environment fails."""
        failed_before = self._failure
        for batch in batches(cells, self._context.matrix):
            self._run_batch(batch)
        return None if failed_before else self._failure

    def _run_batch(self, cells: list[Cell]) -> None:
        self._pending.extend(cells)
        failure = self._failure
        try:
            while self._pending and not failure:
                self._run_worker()
        except SetupError as error:
            failure = harmless(str(error))
            # A user's file can stop its own worker from starting, which says nothing of the rest.
            if not self._context.matrix.is_users(cells[0]):
                self._failure = failure
        self._process = self._in_flight = self._killed_by = None
        while self._pending:
            self._fail_next("error", Reason.of("error", message=str(failure)))

    def _run_worker(self) -> None:
        self._process, self._in_flight, self._retired = None, None, False
        self._require_going_on()
        with closing(self._start()) as worker:
            try:
                self._watch(worker)
            finally:
                try:
                    worker.stop()
                finally:
                    late = self._drain(worker)
        ending, log = worker.ending, worker.log

        if self._retired or not self._pending:
            return
        self._require_going_on()
        if ending and ending.from_outside and not self._killed_by:
            # A scheduler or a person is more likely than the kernel, so it gets one more try.
            self._killed_by = ending
            return
        last = last_words(log)
        if self._process is None:
            cause = f"ended with {ending}" if ending else "did not answer"
            raise SetupError(f"the worker {cause} before it was ready{last}")
        if ending:
            self._fail_next("error", Reason.of("worker-died", ending=str(ending), last_output=last))
        elif not late:
            self._fail_next("timeout", Reason.of("timeout", seconds=self._context.timeout_s))

    def _require_going_on(self) -> None:
        if self._context.stop.is_set():
            raise StoppedError

    def _start(self) -> WorkerProcess:
        job = self._job(list(self._pending))
        key = f"{self._env} user" if self._context.matrix.is_users(job.cells[0]) else self._env
        if not (worker := self._pool.take(server_key(job.cells) if job.server else key)):
            return WorkerProcess(self._site, {JOB_FILE: job})
        try:
            if not job.server:  # A held server has had its job from the start.
                worker.send(JOB_FILE, job)
        except BaseException:
            worker.close()
            raise
        worker.release()
        return worker

    def _job(self, cells: list[Cell]) -> Job:
        context = self._context
        return Job(
            run=self._run.run,
            device=self._run.device,
            cells=cells,
            adapters=context.matrix.adapters(cells),
            jit_cache=self._site.jit_cache,
            method=self._run.method,
            lift_gates=self._run.lift_gates,
            compile_jobs=context.compile_jobs,
            workers=context.workers,
            timeout_s=context.timeout_s,
            harness_digest=self._run.harness_digest,
            seed=context.seed,
            probed=[i for i, cell in enumerate(cells) if cell.key[:-1] in self._probed],
            faults=self._faults,
            served=served_cells(self._run.question, cells),
            server=self._server(cells[0]),
        )

    def _server(self, cell: Cell) -> ServerJob | None:
        if not cell.is_server:
            return None
        from narrowbench.matrix.planning.server_rounds import server_job  # It needs pandas.

        return server_job(self._run, cell)

    def _watch(self, worker: WorkerProcess) -> None:
        """Act on its events until it is done, has ended, or has spent too long on one cell."""
        deadline = time.monotonic() + max(START_TIMEOUT_S, self._context.timeout_s)
        while self._pending and not self._retired:
            self._require_going_on()
            if not (line := worker.read(deadline - time.monotonic(), meanwhile=self._look_around)):
                return
            if self._handle(line):
                deadline = time.monotonic() + self._context.timeout_s

    def _look_around(self) -> None:
        self._require_going_on()
        if self._in_flight:
            self._neighbours.look()

    def _drain(self, worker: WorkerProcess) -> bool:
        """Keep a stopped worker's log, and any cell that it finished just before it was stopped."""
        try:
            return any(list(map(self._handle, iter(partial(worker.read, 0), None))))
        finally:
            self._context.store.add_log(self._env, worker.log)

    def _handle(self, line: bytes) -> bool:
        """Act on an event, and say whether the worker has moved on to another cell."""
        match event := _EVENT.validate_json(line):
            case StartFailed():
                raise SetupError(event.reason)
            case Ready():
                self._store_process(event)
            case Compiling():
                self._context.progress.compiling(self._env, event.done, event.total)
            case Began():
                self._in_flight = event.row
            case Finished():
                self._retired, row = event.retiring, event.row
                if event.fails_all_shapes and row.cause:
                    self._faults[row.variant_key] = row.cause
                self._store_next(row)
        return not isinstance(event, Began)

    def _store_process(self, ready: Ready) -> None:
        self._process = uuid.uuid4().hex[:12]
        self._context.store.add(
            Process(
                run=self._run.run,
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
                cuda_compat=ready.cuda_compat,
            )
        )

    def _fail_next(self, status: Status, cause: Reason) -> None:
        method, run = self._run.method, self._run.run
        row = self._in_flight or Measurement.pending(self._pending[0], method, run)
        cause = cause.adding(step="died-in-probe", probe=row.probe) if row.probe else cause
        self._store_next(row.ended(status, cause))

    def _store_next(self, row: Measurement) -> None:
        if row.status == "error":
            _require_disk_space(row.reason or "", self._context.stage.parent)
        if self._killed_by:
            note = f"tried again, after a worker ended with {self._killed_by}"
            row = replace(row, notes=[*row.notes, note])
        self._pending.popleft()
        self._in_flight = self._killed_by = None
        notes = list(map(_presentable, row.notes))
        row = replace(row, process=self._process, notes=notes, evidence=self._evidence_of(row))
        if row.status == "ok":
            self._probed.add(row.key[:-1])
        elif row.cause:
            row = row.ended(row.status, self._completed(row, row.cause))
        self._context.store.add(self._neighbours.noted_in(row))
        self._context.progress.advance(row)

    def _evidence_of(self, row: Measurement) -> EvidenceLevel:
        if self._gpu and row.status == "ok":
            return "hardware"  # It has just passed there.
        return self._evidence.level(row.op, row.impl, self._gpu.capability if self._gpu else None)

    def _completed(self, row: Measurement, cause: Reason) -> Reason:
        """Remove private text from a cause, and add what only the host knows."""
        texts = {name: value for name, value in cause.fields.items() if isinstance(value, str)}
        cause = cause.adding(**{name: _presentable(text) for name, text in texts.items()})
        if row.status != "wrong":
            return cause
        if not self._context.matrix.is_users(row):
            if known := known_fault(row.op, row.impl, row.library, row.case, cause.code):
                script = f"{SCRIPT_FOLDER}/{known.script}"
                cause = cause.adding(known_fault=known.fault, script=script)
            elif self._gpu and row.evidence != "hardware":
                cause = cause.adding(unproven_on=self._gpu.capability)
        if row.role != "ceiling" and row.check_seed is not None:
            cause = cause.adding(**replay_fields(row, self._run, self._context.matrix))
        return cause


def server_key(cells: list[Cell]) -> str:
    """Give the pool's key for the server that is to measure just these cells."""
    return repr([cell.key for cell in cells])


def _require_disk_space(reason: str, folder: Path) -> None:
    """Raise if the disk is full.

    That is no fault of the kernel's. It stops the run, and the cell stays unfinished.
    """
    for code in (errno.ENOSPC, errno.EDQUOT):
        if os.strerror(code) in reason:
            raise OSError(code, f"{os.strerror(code)}, in a worker")
    # A worker may have died with no disk space to say why.
    (folder / "probe").write_bytes(bytes(_PROBE_BYTES))
    (folder / "probe").unlink(missing_ok=True)


def _presentable(text: str) -> str:
    """Make text safe to publish, and cut out the middle of a long one, which the log keeps."""
    return without_middle(scrub(harmless(text)), _REASON_LIMIT)
