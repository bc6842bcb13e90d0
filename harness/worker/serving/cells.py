"""Start one server, and measure a job's cells on it."""

import asyncio
import hashlib
import json
import os
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from narrowbench.harness.adapters.engine import LOOPBACK, load_engine
from narrowbench.harness.records.cells import UnsupportedError
from narrowbench.harness.records.job import Event, Finished, Job
from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.operations.servers import SERVING
from narrowbench.harness.records.reasons import Reason
from narrowbench.harness.records.results import Measurement, Status
from narrowbench.harness.records.servers import ServerFacts, ServerJob
from narrowbench.harness.records.text import error_text
from narrowbench.harness.records.tiles import write_tile_files
from narrowbench.harness.worker.serving import load, steps
from narrowbench.harness.worker.serving.client import Client, RefusedError
from narrowbench.harness.worker.serving.dummy_model import write_model
from narrowbench.harness.worker.serving.process import (
    ServerProcess,
    free_port,
    new_key,
)

_POLL_S = 0.2
_TILES = "tiles"  # Within the server's working folder.
# Of the host's patience. After it, the host would start the same server again for the next cell.
_SHARE_OF_TIMEOUT = 0.95


async def measure_cells(job: Job, folder: Path, emit: Callable[[Event], None]) -> None:
    """Give each cell a row. Once the server has failed, the remaining ones get the same cause."""
    assert job.server is not None
    failure: tuple[Status, Reason] | None = None
    digest = hashlib.sha256(json.dumps(job.server.files).encode()).hexdigest()[:16]
    # vLLM finds what it has compiled for a model by the model's path.
    model = Path(job.jit_cache, "models", f"{digest}-{job.harness_digest[:8]}")
    server = _Server(job.server, model, folder / "server")
    for cell in job.cells:
        start, row = time.perf_counter(), Measurement.pending(cell, job.method, job.run)
        row = replace(row, input_digest=digest, op_revision=describe(cell.op).revision)
        try:
            if not failure:
                row = await asyncio.wait_for(server.measure(row), _SHARE_OF_TIMEOUT * job.timeout_s)
        except UnsupportedError as refusal:
            row = row.ended("unsupported", refusal.reason)
        except TimeoutError:
            failure = "timeout", Reason.of("timeout", seconds=job.timeout_s)
        except Exception as error:
            traceback.print_exc()
            failure = "error", server.cause_of(error)
        row = row.ended(*failure) if failure else row
        emit(Finished(row=replace(row, wall_s=round(time.perf_counter() - start, 4))))
    await server.close()


class _Server:
    def __init__(self, job: ServerJob, model: Path, folder: Path) -> None:
        self._job, self._model, self._folder = job, model, folder
        self._process: ServerProcess | None = None
        self._client: Client | None = None
        self._facts: ServerFacts | None = None

    async def measure(self, row: Measurement) -> Measurement:
        self._facts = self._facts or await self._start()
        try:
            return replace(await self._timed(row), status="ok", server=self._facts)
        except RefusedError as refusal:
            raise UnsupportedError(Reason.of("engine-refuses", message=str(refusal))) from refusal

    async def _start(self) -> ServerFacts:
        engine, model = load_engine(self._job.vendor), self._model
        self._folder.mkdir()
        vocabulary = write_model(self._job.files, model)
        port, key = free_port(LOOPBACK), new_key()
        command = [self._job.vendor, *engine.dummy_server(model, port, key), *self._job.arguments]
        variables = {**engine.variables, **self._job.variables}
        if engine.tiles:
            # `tune` tells its user to export this, and the default must not get those tiles.
            os.environ.pop(engine.tiles.variable, None)
            if self._job.tile_files:
                write_tile_files(self._job.tile_files, self._folder / _TILES)
                variables[engine.tiles.variable] = _TILES
        self._process = ServerProcess(command, variables, self._folder)
        self._client = Client(f"http://{LOOPBACK}:{port}", key, vocabulary)
        while not await self._client.is_ready():
            self._process.require_running()
            await asyncio.sleep(_POLL_S)
        start_s = round(time.monotonic() - self._process.started, 1)
        return ServerFacts(**await self._process.ask("limits"), start_s=start_s)

    async def _timed(self, row: Measurement) -> Measurement:
        assert self._client and self._process and self._facts  # noqa: PT018
        sizes = [int(size) for size in row.parts.sizes.values()]
        if row.op == SERVING:
            served = await load.serve(self._client, *sizes)
            return replace(
                row, samples_us=served.token_us, latency=served.latency, notes=served.notes
            )
        sequences, new, context = sizes
        if new > 1:
            step = await steps.prefill(self._client, self._process, new)
        elif sequences * (context + steps.DECODED_TOKENS + sequences) > self._facts.cache_tokens:
            raise UnsupportedError("the server's cache does not hold that many tokens")
        else:
            step = await steps.decode(self._client, self._process, sequences, context)
        return replace(row, samples_us=step.wall_us, kernels=step.kernels, host_us=step.span_us)

    def cause_of(self, error: Exception) -> Reason:
        """Give the server's own words if it has failed, since the client sees only a bad reply."""
        words = self._process and self._process.first_error()
        if words or isinstance(error, ChildProcessError):
            return Reason.of("server-failed", message=words or str(error))
        return Reason.of("error", message=error_text(error))

    async def close(self) -> None:
        if self._client:
            await self._client.close()
