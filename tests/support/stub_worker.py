"""A worker for tests of the host. It starts in a tenth of a second, since it runs no kernel.

It is the real worker's process, with its lease and its record types, but it makes its rows up.
An implementation acts as its namesake in kernels.py or user_files/slow_kernel.py does.
"""

import hashlib
import os
import random
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

del sys.argv[0]
sys.path[0] = sys.argv[0]  # The stage.

from narrowbench.harness.records import jsonl  # noqa: E402
from narrowbench.harness.records.job import EVENTS_FILE, Began, Finished, Ready  # noqa: E402
from narrowbench.harness.records.operations import describe  # noqa: E402
from narrowbench.harness.records.reasons import Reason  # noqa: E402
from narrowbench.harness.records.results import Measurement  # noqa: E402
from narrowbench.harness.worker import installed, main  # noqa: E402


def correct(row):
    samples = [random.uniform(100, 101) for _ in range(10)]
    return replace(row, status="ok", samples_us=samples, kernel_error=0.001, format_error=0.03)


def raises(row):
    message = f"RuntimeError: no kernel image in {Path.home()}/build/kernel.so"
    return row.ended("error", Reason.of("error", message=message))


def one_nan(row):
    reason = Reason.of("not-finite", first="the first is at (0, 0)")
    return replace(row.ended("wrong", reason), kernel_error=float("nan"))


def hangs(row):
    subprocess.Popen(["sh", "-c", "sleep 600; :", f"hung-compiler {sys.argv[1]}"])
    print("about to hang")
    time.sleep(600)


def slow(row):
    if log := os.environ.get("TEST_KERNEL_LOG"):
        with Path(log).open("a") as file:
            card = os.environ["CUDA_VISIBLE_DEVICES"]
            print(card, os.getpid(), row.case["m"], time.time(), file=file)
    while row.case["m"] >= 3 and Path(os.environ.get("TEST_KERNEL_HOLD", "/absent")).exists():
        time.sleep(0.05)
    time.sleep(0.1)
    return correct(row)


def jittery(row):
    """By M: steady; a noisy start that later rounds settle; and noisy for good."""
    while row.round == 5 and Path(os.environ.get("TEST_KERNEL_HOLD", "/absent")).exists():
        time.sleep(0.05)
    step = {1: 0, 2: 0.9 * (row.round <= 3)}.get(row.case["m"], 10)
    return replace(correct(row), samples_us=[100 + step * (row.round % 3 - 1)])


def short_window(row):
    if not row.case.get("window"):
        return correct(row)
    reason = Reason.of("over-limit", measure="kernel error", error=0.05, limit=0.008, first="row 0")
    return replace(row.ended("wrong", reason), library=os.environ["TEST_LIBRARY"])


ACTS = {
    "triton": short_window,
    "jittery": jittery,
    "raises": raises,
    "one_nan": one_nan,
    "hangs": hangs,
    "segfaults": lambda row: os.kill(os.getpid(), signal.SIGSEGV),
    "exits_quietly": lambda row: os._exit(0),
    "first": slow,
    "second": slow,
}


def work(job, folder):
    def emit(event):
        jsonl.append(folder / EVENTS_FILE, event, durable=False)

    emit(Ready(gpu=None, cuda=None, nvcc=None, packages={}, markers=installed.markers()))
    for cell in job.cells:
        operation = describe(cell.op)
        row = replace(
            Measurement.pending(cell, job.method, job.run),
            op_revision=operation.revision,
            input_digest=hashlib.sha256(cell.parts.label.encode()).hexdigest()[:16],
            flops=10**6 * (operation.rate == "flops"),
            bytes_moved=10**6,
        )
        emit(Began(row=row))
        name = cell.impl.partition("/")[2].rpartition("-")[2]
        emit(Finished(row=ACTS.get(name, correct)(row)))


main.work = work
main.main()
