"""One helper: it takes cells in turn with the others, and calls each kernel once."""

import contextlib
import fcntl
import gc
import hashlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import torch

from narrowbench.harness import adapters
from narrowbench.harness.checking.shape_probes import fitted
from narrowbench.harness.checking.trials import seeded
from narrowbench.harness.operations import OPERATIONS, weight_cache
from narrowbench.harness.operations.problem import Problem
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.job import Job, adapter_key
from narrowbench.harness.records.probe_cells import with_partial_tile
from narrowbench.harness.worker.precompile import (
    IDLE_FILE,
    mark_path,
    mark_tried,
    untried,
    untried_extras,
)

_START_S, _POLL_S = 300, 0.2
_TRIES, _RETRY_S = 5, 1.0  # For a cell that finds the GPU full.
_LITTLE_BYTES = 1 << 28  # Less than a helper's CUDA context, so not worth a collection.


def compile_cells(job: Job, folder: Path) -> None:
    signal.alarm(_START_S)
    sys.stdin.read()  # The worker closes it when the GPU may be used.
    device = torch.device(job.device)
    for address in job.adapters.values():
        if _adapter_for_this_gpu(address, job):
            adapters.preload(address)
    gc.freeze()  # Or each collection would walk the vendors' modules, which takes a second.
    for cell, is_needed in _claimed(job, folder):
        adapter = _adapter_for_this_gpu(job.adapters[adapter_key(cell.op, cell.impl)], job)
        if adapter is None:
            mark_tried(job, cell)
            continue
        signal.setitimer(signal.ITIMER_REAL, job.timeout_s)
        for _ in range(_TRIES):
            has_fitted = _fits(partial(_call, adapter, cell, job, folder, is_needed=is_needed))
            _give_back_memory(device, all_of_it=not has_fitted)
            if has_fitted:
                # If the kernel broke the context, this raises, and the others take the rest.
                torch.ones(1, device=device).item()
                mark_tried(job, cell)
                break
            time.sleep(_RETRY_S)
        signal.setitimer(signal.ITIMER_REAL, 0)
    # Tearing a vendor's modules down takes seconds.
    os._exit(0)


def _adapter_for_this_gpu(address: str, job: Job) -> adapters.Adapter | None:
    capability = torch.cuda.get_device_capability() if job.device == "cuda" else None
    with contextlib.suppress(Exception):  # The worker reports it.
        adapter = adapters.load(address)
        if job.lift_gates or not adapter.needs.hardware_refusal(capability):
            return adapter
    return None


def _call(
    adapter: adapters.Adapter, cell: Cell, job: Job, folder: Path, *, is_needed: bool
) -> None:
    for inputs in _inputs(cell, adapter.needs, job, folder, with_probes=is_needed):
        kernel = adapter.prepare(inputs)
        if is_needed or not kernel.per_shape:
            kernel.run()


def _fits(call: Callable[[], None]) -> bool:
    """Make the call, and say whether it had the memory. The worker reports any other failure."""
    try:
        call()
    except Exception as error:
        return "out of memory" not in str(error)
    return True


def _give_back_memory(device: torch.device, *, all_of_it: bool) -> None:
    """Drop the weights that are kept for the next cell, if the helpers crowd the GPU."""
    if device.type == "cuda" and torch.cuda.memory_reserved(device) > _LITTLE_BYTES:
        free, total = torch.cuda.mem_get_info(device)
        if all_of_it or free < total / 2:
            weight_cache.forget()
            gc.collect()
            torch.cuda.empty_cache()


def _claimed(job: Job, folder: Path) -> Iterator[tuple[Cell, bool]]:
    """Give the cells that no other helper has taken.

    False is for a shape that a kernel does not get if it is compiled for each.
    """
    cells = untried(job)
    waiting = [*((cell, True) for cell in openers_first(cells)), *untried_extras(job).values()]
    # The check needs only some of these, so they only fill the wait for a slow compiler.
    spare = [(cell, False) for cell in map(with_partial_tile, cells) if cell]
    while waiting or (spare and untried(job)):
        for queue, item in ((own, x) for own in (waiting, spare) for x in own):
            # A second helper would only wait for the library that the first is building.
            with _opening(folder, item[0]) as may_start:
                if may_start:
                    queue.remove(item)
                    (folder / IDLE_FILE).unlink(missing_ok=True)
                    if _claim(folder / f"claim-{mark_path(job, item[0]).name}"):
                        yield item
                    break
        else:
            (folder / IDLE_FILE).touch()
            time.sleep(_POLL_S)


@contextlib.contextmanager
def _opening(folder: Path, cell: Cell) -> Iterator[bool]:
    """Say whether a cell may start: no other helper is in the first one of its variant."""
    name = hashlib.sha256(cell.variant_key.encode(errors="replace")).hexdigest()
    with (folder / f"opening-{name}").open("a") as file:
        if file.tell():
            yield True
        elif _locked(file):
            yield True
            file.write("done")
        else:
            yield False


def _locked(file: TextIO) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def openers_first(cells: list[Cell]) -> list[Cell]:
    """Sort the first cell of each variant to the front.

    An implementation's first cell builds its library, which can take longer than all else.
    """
    openers = {cell.variant_key: cell for cell in reversed(cells)}
    return sorted(cells, key=lambda cell: cell is not openers[cell.variant_key])


def _claim(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _inputs(
    cell: Cell, needs: adapters.Needs, job: Job, folder: Path, *, with_probes: bool
) -> Iterator[Any]:
    """Give the inputs of a timed cell, or those of a probe's shape."""
    device, build = torch.device(job.device), OPERATIONS[cell.op].build
    if cell not in (*job.cells, *job.served, *map(with_partial_tile, job.cells)):
        problem = fitted(cell.case, needs, lambda case: build(case, device))[1]
        yield problem.inputs
        for probe in problem.probes if with_probes else ():
            if probe.case and not probe.instead_of:  # These have shapes of their own.
                trial = probe.make(seeded(job.seed, probe.name, device))
                yield from [trial.inputs] if isinstance(trial, Problem) else []
        return
    needs.require_case(cell.case)
    torch.cuda.empty_cache()
    # One helper builds at a time, since the references take many times the inputs' memory.
    with (folder / "building").open("w") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        inputs = build(cell.case, device).inputs
        torch.cuda.empty_cache()
    yield inputs
