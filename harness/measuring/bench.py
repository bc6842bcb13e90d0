"""The device that a worker measures on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from narrowbench.harness.adapters import Capability
from narrowbench.harness.records.cells import Device
from narrowbench.harness.records.results import METHODS, Gpu, Method
from narrowbench.harness.timing import Timing, nvml
from narrowbench.harness.timing.gpu import GpuTimer
from narrowbench.harness.timing.host import time_on_host


class CudaStartError(Exception):
    """CUDA does not work in this environment."""


@dataclass(frozen=True)
class Bench:
    device: torch.device
    timer: Callable[[Callable[[], Any]], Timing]
    capability: Capability | None = None
    gpu: Gpu | None = None
    flush_buffer: torch.Tensor | None = None

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def make_cold(self) -> None:
        if self.flush_buffer is not None:
            self.flush_buffer.sum().item()

    def is_usable(self) -> bool:
        """Tell whether the device still works.

        One illegal memory access breaks a CUDA context for good.
        """
        try:
            torch.ones(1, device=self.device).item()
        except RuntimeError:
            return False
        return True


def open_bench(device: Device, method: Method = METHODS["cuda"]) -> Bench:
    if device == "cpu":
        return Bench(torch.device("cpu"), time_on_host)
    gpu, capability, monitor = find_gpu()
    flush_bytes = max(256 << 20, 4 * (gpu.l2_bytes or 0))
    flush_buffer = torch.ones(flush_bytes // 4, dtype=torch.float32, device="cuda")
    timer = GpuTimer(method, flush_buffer, monitor)
    return Bench(torch.device("cuda"), timer, capability, gpu, flush_buffer)


def find_gpu() -> tuple[Gpu, Capability, nvml.Monitor]:
    """Describe the GPU. This takes none of its memory."""
    try:
        torch.cuda.init()
        properties = torch.cuda.get_device_properties(0)
    except (RuntimeError, AssertionError) as error:  # A CPU-only torch raises the second.
        raise CudaStartError(
            f"CUDA did not start with host driver {nvml.driver_version() or 'unknown'} and this "
            f"environment's CUDA {torch.version.cuda or 'none'}: {error}"
        ) from error
    monitor, capability = nvml.Monitor(str(properties.uuid)), (properties.major, properties.minor)
    gpu = replace(monitor.describe(properties.name, capability), l2_bytes=properties.L2_cache_size)
    return gpu, capability, monitor


def probe() -> list[str]:
    """Give the name of the GPU, once a kernel has run on it. This is for `doctor`."""
    bench = open_bench("cuda")
    bench.make_cold()
    return [torch.cuda.get_device_name()]
