"""Count other processes on a GPU from the host. In a container, NVML lists only its own."""

import contextlib
from dataclasses import replace
from typing import Any

import pynvml

from narrowbench.harness.records.results import Clocks, Measurement
from narrowbench.matrix.runners import HostGpu


class Neighbours:
    """A count of the other processes on a GPU.

    With no GPU, or a driver that will not say, it leaves each row as it is.
    """

    def __init__(self, gpu: HostGpu | None) -> None:
        self._handle: Any = None
        self._seen: list[int] = []
        if gpu:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)

    def look(self) -> None:
        """Count the other processes on the GPU now.

        Call this only while a cell runs, when one process is the worker and none compiles ahead.
        """
        if self._handle is None:
            return
        with contextlib.suppress(pynvml.NVMLError):
            if processes := pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle):
                self._seen.append(len(processes) - 1)

    def noted_in(self, row: Measurement) -> Measurement:
        """Give the row the most that were seen since the last row, if it was timed."""
        self.look()
        seen, self._seen = self._seen, []
        if not (seen and row.samples_us):
            return row
        clocks = row.clocks_after or Clocks()
        most = max(*seen, clocks.other_processes or 0)
        return replace(row, clocks_after=replace(clocks, other_processes=most))
