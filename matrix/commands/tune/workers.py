"""Put `tune`'s requests to workers. One that crashes or hangs costs one request."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Annotated

from pydantic import Field, TypeAdapter

from narrowbench.harness.records.tile_jobs import (
    REQUESTS_FILE,
    Attempt,
    Busy,
    Request,
    TileAnswer,
    TileOutcome,
    TileTrial,
    TuningJob,
)
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.execution.pool import WorkerPool, pool_size
from narrowbench.matrix.execution.tasks import task_records
from narrowbench.matrix.execution.worker import (
    START_TIMEOUT_S,
    WorkerProcess,
    WorkerSite,
    last_words,
)

_FUNCTION = "harness.worker.tuning.request_loop:serve"
_EAGER_S = 0.5  # Most answers take milliseconds.
# Each costs an engine's start. Beyond this, the fault is not the tiles'.
_MOST_LOSSES = 20
_ANSWER: TypeAdapter[TileAnswer] = TypeAdapter(Annotated[TileAnswer, Field(discriminator="answer")])


@dataclass(frozen=True)
class TuningSetup:
    site: WorkerSite
    job: TuningJob
    keep_log: Callable[[str], None]


class TileWorkers:
    """Fresh processes, one at a time. Those that will be needed start side by side."""

    def __init__(self, setup: TuningSetup, needed: int) -> None:
        self._setup, self._pool, self._losses = setup, WorkerPool(), 0
        self._records = task_records(setup.site, _FUNCTION, asdict(setup.job))
        self._current: WorkerProcess | None = None
        self._spares = min(needed, pool_size(setup.job.jobs)) - 1

    def renew(self) -> None:
        """Have the next request go to a process that has had none."""
        if worker := self._current:
            self._current = None
            worker.close()
            self._setup.keep_log(worker.log)

    def close(self) -> None:
        try:
            self.renew()
        finally:
            self._pool.close()

    def ask(self, request: Request) -> TileAnswer:
        limit_s = self._setup.job.timeout_s
        if not (isinstance(request, Attempt) and request.trial.tile):
            limit_s = max(limit_s, START_TIMEOUT_S)  # The layer's other kernels may compile first.
        elif self._current is None:
            # A tile is not to blame for the time that a process takes to warm up.
            warm = self.ask(Attempt(TileTrial(request.trial.cell, None), "screen"))
            if isinstance(warm, TileOutcome) and warm.status != "ok":
                raise SetupError(f"the default tile fails in a new worker: {warm.reason}")
        worker = self._worker()
        worker.send(REQUESTS_FILE, request)
        while isinstance(answer := _next_answer(worker, limit_s), Busy):
            pass
        if isinstance(answer, TileOutcome) and answer.retiring:
            self.renew()
            self._losses += 1
            if self._losses > _MOST_LOSSES:
                raise SetupError(f"{self._losses} workers were lost, the last so: {answer.reason}")
        return answer

    def _worker(self) -> WorkerProcess:
        if self._current is None:
            site = self._setup.site
            self._current = self._pool.take(_FUNCTION) or WorkerProcess(site, self._records)
            self._current.release()
            for _ in range(self._spares):
                self._pool.try_start(_FUNCTION, site, self._records)
            self._spares = 0
            self._pool.await_ready()
        return self._current


def _next_answer(worker: WorkerProcess, limit_s: float) -> TileAnswer:
    if line := worker.read(limit_s, eager_s=_EAGER_S):
        return _ANSWER.validate_json(line)
    worker.stop()
    if worker.ending:
        reason = f"the worker ended with {worker.ending}{last_words(worker.log)}"
        return TileOutcome(status="error", reason=reason, retiring=True)
    reason = f"no result within {limit_s:g} s; --timeout sets the limit"
    return TileOutcome(status="timeout", reason=reason, retiring=True)
