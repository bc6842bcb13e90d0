"""One helper: it takes cells in turn with the others, and calls each kernel once."""

import contextlib
import fcntl
import os
import signal
import sys
from collections.abc import Iterator
from itertools import takewhile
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
    cells, probes = untried(job), untried_probes(job)
    yield from ((cell, True) for cell in openers_first(cells))
    yield from probes.values()
    # The check needs only some of these, so they only fill the wait for a slow compiler.
    ragged = filter(None, map(with_partial_tile, cells))
    yield from ((cell, False) for cell in takewhile(lambda _: untried(job), ragged))


def openers_first(cells: list[Cell]) -> list[Cell]:
    """An implementation's first cell builds its library, which can take longer than all else."""
    openers = {cell.variant_key: cell for cell in reversed(cells)}
    return sorted(cells, key=lambda cell: cell is not openers[cell.variant_key])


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
