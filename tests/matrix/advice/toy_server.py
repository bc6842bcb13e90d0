"""A task in place of `run_engine`. It notes when it was ready, and when it had its turn."""

import fcntl
import json
import os
import time
from pathlib import Path

from narrowbench.harness.records.engine_steps import EngineJob, KernelSum, TracedStep
from narrowbench.harness.worker.standby import await_turn


def run_engine(**fields):
    job, shared = EngineJob.of(fields), Path(os.environ["TEST_SHARED"])
    trouble = os.environ.get("TEST_TROUBLE") if job.arguments else None
    if trouble == "hangs":
        time.sleep(600)
    time.sleep(0.3 * bool(job.arguments))
    if trouble == "crowded" and sum(not is_over(own) for own in Path("..").glob("job-*")) > 1:
        raise MemoryError("the others took it all")
    ready = time.time()
    await_turn(Path())
    began = time.time()
    time.sleep(0.1)
    (shared / f"{began}.json").write_text(json.dumps([ready, began, time.time(), job.arguments]))
    for step in job.steps:
        yield TracedStep(
            tokens=step.tokens,
            wall_us=3000,
            device_us=1500,
            layers_us=1200,
            missing_kernels=[],
            functions={"marlin": KernelSum(4, 320)},
        )


def is_over(exchange):
    with (exchange / "lease").open() as lease:
        try:
            fcntl.flock(lease, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
