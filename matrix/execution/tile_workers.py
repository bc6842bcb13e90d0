"""Workers for `tune`. One that crashes or hangs is replaced, at the cost of one request."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from narrowbench.harness.records import jsonl
from narrowbench.harness.records.job import EVENTS_FILE
from narrowbench.harness.records.tile_jobs import (
    REQUESTS_FILE,
    Attempt,
    Busy,
    Imported,
    Request,
    TileAnswer,
    TileOutcome,
    TileTrial,
    TuningJob,
)
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.execution.launching import (
    START_TIMEOUT_S,
    last_words,
    open_launch,
    read_log,
)
from narrowbench.matrix.execution.standby import wave_size
from narrowbench.matrix.execution.tasks import write_task
from narrowbench.matrix.runners import HostGpu, Installation, Runner

_FUNCTION = "harness.worker.tuning.serving:serve"
_POLL_S = 0.005
# Asking a container's engine is slow, so only a worker that is silent for long is asked after.
_SILENCE_S, _ASKING_S = 0.5, 0.2
# Each costs an engine's start. Beyond this, the fault is not the tiles'.
_MOST_LOSSES = 20
_ANSWER: TypeAdapter[TileAnswer] = TypeAdapter(Annotated[TileAnswer, Field(discriminator="answer")])


@dataclass(frozen=True, kw_only=True)
class Site:
    runner: Runner
    installation: Installation
    stage: Path
    gpu: HostGpu | None
    terms: TuningJob
    keep_log: Callable[[str], None]


class _Process:
    def __init__(self, site: Site) -> None:
        with ExitStack() as stack:
            launch = stack.enter_context(open_launch(site.stage, site.installation, site.gpu))
            self._log, self._requests = launch.log, launch.exchange / REQUESTS_FILE
            self._requests.touch()
            write_task(site.runner, launch, _FUNCTION, asdict(site.terms))
            self._answers = stack.enter_context((launch.exchange / EVENTS_FILE).open("rb"))
            self._worker = site.runner.start(launch)
            stack.callback(lambda: site.keep_log(read_log(self._log)))
            stack.callback(self._worker.stop)
            self.close = stack.pop_all().close

    def await_start(self) -> Imported:
        answer = self._answer(START_TIMEOUT_S)
        if not isinstance(answer, Imported):
            raise SetupError(f"the worker did not start: {getattr(answer, 'reason', answer)}")
        return answer

    def ask(self, request: Request, limit_s: float) -> TileAnswer:
        jsonl.append(self._requests, request, durable=False)
        while isinstance(answer := self._answer(limit_s), Busy):
            pass
        return answer

    def _answer(self, limit_s: float) -> TileAnswer:
        line, ending, start = b"", None, time.monotonic()
        while not (line := line + self._answers.readline()).endswith(b"\n"):
            if ending:
                self.close()
                reason = f"the worker ended with {ending}{last_words(read_log(self._log))}"
                return TileOutcome(status="error", reason=reason, retiring=True)
            if (silent_s := time.monotonic() - start) > limit_s:
                reason = f"no result within {limit_s:g} s; --timeout sets the limit"
                return TileOutcome(status="timeout", reason=reason, retiring=True)
            time.sleep(_POLL_S)
            ending = self._worker.wait(_ASKING_S) if silent_s > _SILENCE_S else None
        return _ANSWER.validate_json(line)


class Workers:
    """Gives fresh processes. Those that will be needed import their engine side by side."""

    def __init__(self, site: Site, stack: ExitStack, needed: int) -> None:
        self._site, self._stack, self._losses = site, stack, 0
        self._current: _Process | None = None
        started = [self._start() for _ in range(min(needed, wave_size(site.terms.jobs, 1)))]
        self._spares = deque[_Process]()
        for process in started:
            # A CUDA context would hold memory while another process is timed.
            if process.await_start().holds_gpu and self._spares:
                process.close()
            else:
                self._spares.append(process)

    def renew(self) -> None:
        """The next request goes to a process that has had none."""
        if self._current:
            self._current.close()
        self._current = None

    def ask(self, request: Request) -> TileAnswer:
        is_new, limit_s = self._current is None, self._site.terms.timeout_s
        if not (isinstance(request, Attempt) and request.trial.tile):
            limit_s = max(limit_s, START_TIMEOUT_S)  # The layer's other kernels may compile first.
        elif is_new:
            # A tile is not to blame for the time that a process takes to warm up.
            warm = self.ask(Attempt(TileTrial(request.trial.cell, None), "screen"))
            if isinstance(warm, TileOutcome) and warm.status != "ok":
                raise SetupError(f"the default tile fails in a new worker: {warm.reason}")
        answer = self._process().ask(request, limit_s)
        if isinstance(answer, TileOutcome) and answer.retiring:
            self.renew()
            self._losses += 1
            if self._losses > _MOST_LOSSES:
                raise SetupError(f"{self._losses} workers were lost, the last so: {answer.reason}")
        return answer

    def _process(self) -> _Process:
        if self._current is None and self._spares:
            self._current = self._spares.popleft()
        elif self._current is None:
            self._current = self._start()
            self._current.await_start()
        return self._current

    def _start(self) -> _Process:
        return self._stack.enter_context(closing(_Process(self._site)))


@contextmanager
def open_workers(site: Site, needed: int) -> Iterator[Workers]:
    with ExitStack() as stack:
        yield Workers(site, stack, needed)
