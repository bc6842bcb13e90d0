"""The process that a runner starts. It reads a job and reports each cell as an event."""

import asyncio
import contextlib
import faulthandler
import fcntl
import gc
import json
import os
import signal
import sys
import threading
import traceback
from functools import partial
from pathlib import Path

from narrowbench.harness.records import jsonl
from narrowbench.harness.records.job import (
    EVENTS_FILE,
    JOB_FILE,
    LEASE_FILE,
    STANDBY_FILE,
    TASK_FILE,
    USER_PACKAGE,
    Began,
    Compiling,
    Event,
    Finished,
    Job,
    Ready,
    StartFailed,
    Task,
    adapter_key,
    resolve,
)
from narrowbench.harness.records.probe_cells import probe_cells
from narrowbench.harness.records.results import Gpu, Measurement
from narrowbench.harness.records.text import error_text
from narrowbench.harness.worker import cuda_compat, installed, toolchain
from narrowbench.harness.worker.precompile import HELPER_FLAG, Compilers, mark_tried
from narrowbench.harness.worker.standby import stand_by


def main() -> None:
    if sys.argv[1] == "--fingerprint":
        print(f"fingerprint {installed.fingerprint()}")
        return
    cuda_compat.enable()
    folder = Path(sys.argv[1])
    faulthandler.enable()
    if HELPER_FLAG in sys.argv:
        from narrowbench.harness.worker.precompile.helper import compile_cells

        compile_cells(Job.read(folder), folder)
        return
    threading.Thread(target=_die_with_host, args=(folder / LEASE_FILE,), daemon=True).start()
    if (folder / TASK_FILE).exists():
        task = Task(**json.loads((folder / TASK_FILE).read_bytes()))
        toolchain.configure(Path(task.jit_cache))
        os.chdir(folder)
        records = resolve(task.function)(**task.arguments)
        jsonl.append(folder / EVENTS_FILE, list(records))
        return
    gc.disable()  # Until the imports are done, which make many objects and little garbage.
    if (folder / STANDBY_FILE).exists() and not (folder / JOB_FILE).exists():
        stand_by(folder)
    job = Job.read(folder)
    toolchain.configure(Path(job.jit_cache))
    (serve if job.server else work)(job, folder)


def _die_with_host(lease: Path) -> None:
    """Free the GPU even if the host is killed outright. The lock crosses containers too."""
    # A later command may have cleared the folder away already.
    with contextlib.suppress(FileNotFoundError), lease.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
    os.killpg(0, signal.SIGKILL)  # Runners give a worker and its compilers their own group.
    os._exit(1)  # A container's first process is immune to that signal.


def _hash_triton_ahead() -> threading.Thread:
    """Have Triton hash its own library in a thread, while this worker starts.

    It must do so before its first launch.
    """

    def hash_it() -> None:
        # Other releases keep the function elsewhere, and then do this when they need it.
        with contextlib.suppress(Exception):
            sys.modules["triton.runtime.cache"].triton_key()

    thread = threading.Thread(target=hash_it, daemon=True)
    thread.start()
    return thread


def _emit(folder: Path, event: Event) -> None:
    jsonl.append(folder / EVENTS_FILE, event, durable=False)


def _ready(gpu: Gpu | None) -> Ready:
    import torch

    return Ready(
        gpu=gpu,
        cuda=torch.version.cuda,
        nvcc=toolchain.nvcc_version(),
        packages=installed.packages(),
        markers=installed.markers(),
        cuda_compat=cuda_compat.version_in_use(),
    )


def serve(job: Job, folder: Path) -> None:
    try:
        from narrowbench.harness.measuring.bench import find_gpu
        from narrowbench.harness.worker.serving.cells import measure_cells

        _emit(folder, _ready(find_gpu()[0] if job.device == "cuda" else None))
    except Exception as error:
        traceback.print_exc()
        _emit(folder, StartFailed(reason=error_text(error)))
        return
    gc.freeze()
    gc.enable()
    asyncio.run(measure_cells(job, folder, partial(_emit, folder)))


def work(job: Job, folder: Path) -> None:
    emit = partial(_emit, folder)

    def report_compiling(done: int, total: int) -> None:
        emit(Compiling(done=done, total=total))

    compilers = Compilers(job, folder)
    if job.only_compiles:
        compilers.begin()
        compilers.finish(report_compiling)
        return
    try:
        # Imported late: the toolchain comes first, and a broken torch needs a reason too.
        from narrowbench.harness import adapters
        from narrowbench.harness.checking.guard import Guard
        from narrowbench.harness.measuring.bench import open_bench
        from narrowbench.harness.measuring.measure import Measurer

        bench = open_bench(job.device, job.method)
        is_users = any(address.startswith(USER_PACKAGE) for address in job.adapters.values())
        guard = Guard() if is_users else None
        loaded = {key: adapters.load(address) for key, address in job.adapters.items()}
        if guard:
            guard.restore()
    except Exception as error:
        traceback.print_exc()
        emit(StartFailed(reason=error_text(error)))
        return

    compilers.begin()
    for key, adapter in loaded.items():
        if not adapter.needs.hardware_refusal(bench.capability):
            adapters.preload(job.adapters[key])
    hashing = _hash_triton_ahead()
    emit(_ready(bench.gpu))
    compilers.finish(report_compiling)
    hashing.join()
    # A full collection would walk every object of the vendors' modules, in the middle of a cell.
    gc.freeze()
    gc.enable()

    measurer = Measurer(
        bench,
        announce=lambda row: emit(Began(row=row)),
        lift_gates=job.lift_gates,
        seed=job.seed,
        faults=job.faults,
        guard=guard,
        has_compat=cuda_compat.version_in_use() is not None,
    )
    probed = set(job.probed)
    for place, cell in enumerate(job.cells):
        row = Measurement.pending(cell, job.method, job.run)
        row = measurer.measure(row, loaded[adapter_key(cell.op, cell.impl)], probed=place in probed)
        mark_tried(job, cell, *probe_cells(cell).values())
        broken = not bench.is_usable()
        emit(Finished(row=row, retiring=broken, fails_all_shapes=measurer.fails_all_shapes))
        if broken:
            return
