"""Start one server, and measure a job's cells on it."""

import asyncio
import hashlib
import json
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from narrowbench.harness.records.cells import UnsupportedError
from narrowbench.harness.records.job import STANDBY_FILE, Event, Finished, Job
from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.operations.servers import SERVING
from narrowbench.harness.records.reasons import Reason
from narrowbench.harness.records.results import Measurement, Status
from narrowbench.harness.records.servers import ServerFacts
from narrowbench.harness.records.text import error_text
from narrowbench.harness.worker.serving import load, steps
from narrowbench.harness.worker.serving.client import RefusedError
from narrowbench.harness.worker.serving.server import Server

# Of the host's patience. After it, the host would start the same server again for the next cell.
_SHARE_OF_TIMEOUT = 0.95


async def measure_cells(job: Job, folder: Path, emit: Callable[[Event], None]) -> None:
    """Give each cell a row. Once the server has failed, the remaining ones get the same cause."""
    assert job.server is not None
    failure: tuple[Status, Reason] | None = None
    digest = hashlib.sha256(json.dumps(job.server.files).encode()).hexdigest()[:16]
    # vLLM finds what it has compiled for a model by the model's path.
    model = Path(job.jit_cache, "models", f"{digest}-{job.harness_digest[:8]}")
    server: Server | None = None
    facts: ServerFacts | None = None
    if (folder / STANDBY_FILE).exists():
        # If this raises, the host starts another worker in its turn, which reports the fault.
        (server := Server(job.server, model, folder)).hold()
    for cell in job.cells:
        start, row = time.perf_counter(), Measurement.pending(cell, job.method, job.run)
        row = replace(row, input_digest=digest, op_revision=describe(cell.op).revision)
        try:
            if not failure:
                async with asyncio.timeout(_SHARE_OF_TIMEOUT * job.timeout_s):
                    server = server or Server(job.server, model, folder)
                    facts = facts or await server.until_ready()
                    row = replace(await _timed(server, facts, row), status="ok", server=facts)
        except RefusedError as refusal:
            row = row.ended("unsupported", Reason.of("engine-refuses", message=str(refusal)))
        except UnsupportedError as refusal:
            row = row.ended("unsupported", refusal.reason)
        except TimeoutError:
            failure = "timeout", Reason.of("timeout", seconds=job.timeout_s)
        except Exception as error:
            traceback.print_exc()
            failure = "error", _cause_of(error, server)
        row = row.ended(*failure) if failure else row
        emit(Finished(row=replace(row, wall_s=round(time.perf_counter() - start, 4))))
    if server:
        await server.client.close()


async def _timed(server: Server, facts: ServerFacts, row: Measurement) -> Measurement:
    sizes = [int(size) for size in row.parts.sizes.values()]
    if row.op == SERVING:
        served = await load.serve(server.client, server.process, *sizes)
        return replace(row, samples_us=served.token_us, latency=served.latency, notes=served.notes)
    sequences, new, context = sizes
    if new > 1:
        step = await steps.prefill(server.client, server.process, new)
    elif sequences * (context + steps.DECODED_TOKENS + sequences) > facts.cache_tokens:
        raise UnsupportedError("the server's cache does not hold that many tokens")
    else:
        step = await steps.decode(server.client, server.process, sequences, context)
    return replace(row, samples_us=step.wall_us, kernels=step.kernels, host_us=step.span_us)


def _cause_of(error: Exception, server: Server | None) -> Reason:
    """Give the server's own words if it has failed, since the client sees only a bad reply."""
    words = server and server.process.first_error()
    if words or isinstance(error, ChildProcessError):
        return Reason.of("server-failed", message=words or str(error))
    return Reason.of("error", message=error_text(error))
