"""Compile ahead. Helper processes fill the JIT caches, and end before anything is timed.

A helper's failure is never reported: the worker meets the same fault in the same cell.
"""

import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from narrowbench.harness.records import compile_marks
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.host_capacity import process_capacity
from narrowbench.harness.records.job import Job
from narrowbench.harness.records.probe_cells import probe_cells
from narrowbench.harness.worker.precompile.tuning import BusyTuning

HELPER_FLAG = "--compile-ahead"
# A helper costs as much to start as the worker, so it must have more than one cell to gain by.
_FEWEST_CELLS = 2
# For a vendor's imports, and its compiler.
_HOST_BYTES_EACH = 4 << 30
_POLL_S = 0.05
# This file exists while a helper finds no cell that it may start.
IDLE_FILE = "idle"
# With no cell done for this long, every helper is waiting for a slow compiler.
_HELD_UP_S = 15.0


def mark_path(job: Job, cell: Cell) -> Path:
    return compile_marks.mark_path(job.jit_cache, job.harness_digest, job.lift_gates, cell)


def mark_tried(job: Job, *cells: Cell) -> None:
    """Record that whatever these cells compile is in the cache now."""
    for path in (mark_path(job, cell) for cell in cells):
        path.parent.mkdir(exist_ok=True)
        path.touch()


def untried(job: Job) -> list[Cell]:
    cells = (cell for cell in job.cells if cell.role != "ceiling")
    return [cell for cell in cells if not mark_path(job, cell).exists()]


def untried_extras(job: Job) -> dict[Path, tuple[Cell, bool]]:
    """Give the probes' and a server's cells that have not been tried, by their marks.

    True is for the shape that every kernel gets.
    """
    variants = {cell.variant_key: cell for cell in job.cells if cell.role != "ceiling"}
    extras = {
        mark_path(job, probe): (probe, place == 0)
        for cell in variants.values()
        for place, probe in enumerate(probe_cells(cell).values())
    }
    for cell in job.served:
        extras.setdefault(mark_path(job, cell), (cell, False))
    return {mark: extra for mark, extra in extras.items() if not mark.exists()}


class Compilers:
    """The helper processes that compile ahead. They start importing at once, beside the worker."""

    def __init__(self, job: Job, folder: Path) -> None:
        cells = untried(job)
        self._job, self._folder = job, folder
        self._cells = cells + [cell for cell, _ in untried_extras(job).values()]
        room = process_capacity(_HOST_BYTES_EACH) // job.workers
        wanted = room if job.compile_jobs is None else job.compile_jobs
        served = sum(not mark_path(job, cell).exists() for cell in job.served)
        count = min(wanted, (len(cells) + served) // _FEWEST_CELLS)
        self._tuning = BusyTuning(Path(job.jit_cache), busy=count > 1)
        self._helpers = [self._start() for _ in range(count if count > 1 else 0)]

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, sys.argv[0], self._folder, HELPER_FLAG],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            # Each would otherwise start a pool as large as the machine.
            env=os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"},
        )

    def begin(self) -> None:
        """Let the helpers start to compile.

        Call this once the worker holds the GPU, which may admit only one process.
        """
        for helper in self._helpers:
            if helper.stdin:
                helper.stdin.close()

    def finish(self, report: Callable[[int, int], None]) -> None:
        """Wait for every helper to end. Each ends itself if a cell takes too long."""
        reported, reported_at, done_at = -1, 0.0, math.inf
        reserves = len(self._helpers)
        while any([helper.poll() is None for helper in self._helpers]):  # noqa: C419
            done, now = self._done(), time.monotonic()
            if done > max(0, reported):
                done_at = now
            # The host takes a silence as long as the timeout for a hang.
            if done != reported or now - reported_at > self._job.timeout_s / 4:
                report(done, len(self._cells))
                reported, reported_at = done, now
            if reserves and now - done_at > _HELD_UP_S and self._has_cells_for_more():
                # Several variants can wait for one library, and then use no core.
                count = min(reserves, process_capacity(_HOST_BYTES_EACH) // self._job.workers)
                self._helpers += [self._start() for _ in range(count)]
                reserves = 0
                self.begin()
            time.sleep(_POLL_S)
        if self._helpers and self._done() != reported:  # The last cells, as their helpers ended.
            report(self._done(), len(self._cells))
        self._tuning.forget()

    def _done(self) -> int:
        return sum(mark_path(self._job, cell).exists() for cell in self._cells)

    def _has_cells_for_more(self) -> bool:
        has_ended = any(helper.returncode == 0 for helper in self._helpers)
        return not (has_ended or (self._folder / IDLE_FILE).exists())
