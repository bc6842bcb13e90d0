"""One helper: it takes cells in turn with the others, and calls each kernel once."""

import contextlib
import fcntl
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from narrowbench.harness import adapters
from narrowbench.harness.checking.hard_cases import fitted
from narrowbench.harness.operations import OPERATIONS
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.hard_cells import with_partial_tile
from narrowbench.harness.records.job import Job, adapter_key
from narrowbench.harness.worker.ahead import mark_path, mark_tried, untried, untried_probes

_START_S = 300


def compile_cells(job: Job, folder: Path) -> None:
    signal.alarm(_START_S)
    sys.stdin.read()  # The worker closes it when the GPU may be used.
    device = torch.device(job.device)
    capability = torch.cuda.get_device_capability() if job.device == "cuda" else None
    for cell, is_needed in _to_call(job):
        if not _claim(folder / f"claim-{mark_path(job, cell).name}"):
            continue
        signal.setitimer(signal.ITIMER_REAL, job.timeout_s)
        with contextlib.suppress(Exception):
            adapter = adapters.load(job.adapters[adapter_key(cell.op, cell.impl)])
            if job.lift_gates or not adapter.needs.hardware_refusal(capability):
                kernel = adapter.prepare(_inputs(cell, adapter.needs, job, folder))
                if is_needed or not kernel.per_shape:
                    kernel.run()
        # If the kernel broke the context, this raises, and the others take the remaining cells.
        torch.ones(1, device=device).item()
        mark_tried(job, cell)
    # Tearing a vendor's modules down takes seconds.
    os._exit(0)


def _to_call(job: Job) -> Iterator[tuple[Cell, bool]]:
    """False is for a shape that a kernel does not get if it is compiled for each."""
    # Neighbours are rivals on one case, and kernels of one library share their code. So this
    # order sets every library's compiler going at once.
    cells, probes = untried(job), untried_probes(job)
    yield from ((cell, True) for cell in cells)
    yield from probes.values()
    # The check needs only some of these, so they only fill the wait for a slow compiler.
    for ragged in filter(None, map(with_partial_tile, cells)):
        if untried(job):
            yield ragged, False


def _claim(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _inputs(cell: Cell, needs: adapters.Needs, job: Job, folder: Path) -> Any:
    """One helper builds at a time, since the references take many times the inputs' memory."""
    device, build = torch.device(job.device), OPERATIONS[cell.op].build
    if cell not in job.cells and cell not in map(with_partial_tile, job.cells):
        return fitted(cell.case, needs, lambda case: build(case, device))[1].inputs
    needs.require_case(cell.case)
    torch.cuda.empty_cache()
    with (folder / "building").open("w") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        inputs = build(cell.case, device).inputs
        torch.cuda.empty_cache()
    return inputs
