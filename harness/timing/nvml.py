"""Read a GPU's identity and state. Nothing here changes a setting."""

import hashlib
from collections.abc import Callable
from typing import Any

import pynvml

from narrowbench.harness.records.results import Clocks, Gpu

# Bits of NVML's clock event reasons. Idling and application clocks are not throttling.
_THROTTLE_REASONS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x10: "sync boost",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """Ask NVML, and give None, never zero, if it refuses, as some cards and MIG slices do."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def driver_version() -> str | None:
    _ask(pynvml.nvmlInit)
    version: str | None = _ask(pynvml.nvmlSystemGetDriverVersion)
    return version


class Monitor:
    def __init__(self, cuda_uuid: str) -> None:
        """Find the card by the UUID that CUDA reports: NVML numbers devices in its own way."""
        self._uuid = cuda_uuid
        _ask(pynvml.nvmlInit)
        handles = (
            _ask(pynvml.nvmlDeviceGetHandleByUUID, f"{kind}-{cuda_uuid}") for kind in ("GPU", "MIG")
        )
        self._handle = next((handle for handle in handles if handle is not None), None)

    def _read(self, query: Callable[..., Any], *arguments: Any) -> Any:
        return None if self._handle is None else _ask(query, self._handle, *arguments)

    def _watts(self, query: Callable[..., Any]) -> float | None:
        milliwatts = self._read(query)
        return None if milliwatts is None else milliwatts / 1000

    def describe(self, name: str, capability: tuple[int, int]) -> Gpu:
        memory = self._read(pynvml.nvmlDeviceGetMemoryInfo)
        memory_mhz = self._read(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_MEM)
        bus_bits = self._read(pynvml.nvmlDeviceGetMemoryBusWidth)
        return Gpu(
            name=name,
            capability=f"{capability[0]}.{capability[1]}",
            # Tells two cards apart without publishing the UUID.
            card=hashlib.sha256(self._uuid.encode()).hexdigest()[:8],
            memory_bytes=None if memory is None else memory.total,
            driver=driver_version(),
            power_limit_w=self._watts(pynvml.nvmlDeviceGetEnforcedPowerLimit),
            max_sm_mhz=self._read(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
            max_memory_mhz=memory_mhz,
            # Two transfers in each cycle.
            peak_gb_s=2 * memory_mhz * bus_bits / 8000 if memory_mhz and bus_bits else None,
        )

    def joules(self) -> float | None:
        """Read the board's energy since the driver started.

        It rises in steps, about ten a second.
        """
        millijoules = self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        return None if millijoules is None else millijoules / 1000

    def clocks(self) -> Clocks:
        mask = self._read(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        reasons = [reason for bit, reason in _THROTTLE_REASONS.items() if (mask or 0) & bit]
        processes = self._read(pynvml.nvmlDeviceGetComputeRunningProcesses)
        return Clocks(
            sm_mhz=self._read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            memory_mhz=self._read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
            power_w=self._watts(pynvml.nvmlDeviceGetPowerUsage),
            temperature_c=self._read(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            throttle_reasons=None if mask is None else reasons,
            # Counted, since a process in a container does not know its number on the host.
            other_processes=len(processes) - 1 if processes else None,
        )
