"""`advise --verify`: start a whole engine, and time and trace its steps."""

import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from narrowbench.harness.adapters import engine
from narrowbench.harness.records.engine_steps import (
    EngineJob,
    TracedStep,
    WantedStep,
    sums_by_function,
)
from narrowbench.harness.records.results import Activity
from narrowbench.harness.timing import Step
from narrowbench.harness.timing.spans import busy_us
from narrowbench.harness.timing.trace import trace_calls
from narrowbench.harness.worker.standby import await_turn

# With the trace's retries, these stay under `engine.MOST_STEPS`.
_WARM_UPS, _TIMED, _TRACED = 5, 15, 5
_REST_S = 0.1  # As after a burst of large products, for the clock to recover.


def run_engine(**fields: Any) -> Iterator[TracedStep]:
    job = EngineJob.of(fields)
    own = engine.load_engine(job.vendor)
    os.environ.update({**own.variables, **job.variables})
    server = own.start(job, engine.write_model(job, Path("model")))
    # Whatever a step compiles, it does so while the other engines start.
    for wanted in job.steps:
        _wall_us(_step(server, wanted))
    await_turn(Path())
    for wanted in job.steps:
        step = _step(server, wanted)
        # The profiler slows the host, so the wall clock is read without it.
        walls = [_wall_us(step) for _ in range(_WARM_UPS + _TIMED)][_WARM_UPS:]
        time.sleep(_REST_S)
        yield read_traces(wanted, trace_calls([step] * _TRACED), statistics.median(walls))


def _step(server: engine.Server, wanted: WantedStep) -> Step:
    if wanted.phase == "decode":
        return server.decode(wanted.tokens, engine.prompt_tokens(wanted))
    return server.prefill(wanted.tokens)


def read_traces(wanted: WantedStep, traces: list[list[Activity]], wall_us: float) -> TracedStep:
    """Sum up the traces of one kind of step.

    Each trace is one step. A kernel counts as run only if every step has it.
    """
    everywhere = set.intersection(*({item.name for item in trace} for trace in traces))
    own = [[item for item in trace if item.name in wanted.kernels] for trace in traces]
    middle = sorted(own, key=busy_us)[len(own) // 2]
    if missing := [name for name in wanted.main_kernels if name not in everywhere]:
        print(f"At M = {wanted.tokens}, the engine lacks", *missing, sep="\n  ")
        print("It ran", *sorted(everywhere), sep="\n  ")
    return TracedStep(
        tokens=wanted.tokens,
        wall_us=wall_us,
        device_us=statistics.median(map(busy_us, traces)),
        layers_us=busy_us(middle),
        missing_kernels=missing,
        functions=sums_by_function(middle),
    )


def _wall_us(step: Step) -> float:
    prepare, run = step
    prepare()
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return round((time.perf_counter() - start) * 1e6, 1)
