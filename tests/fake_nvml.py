"""Stands in for the NVIDIA driver behind nvidia-ml-py."""

from types import SimpleNamespace

import pynvml

UUIDS = ["GPU-aaaa1111-0000", "GPU-bbbb2222-0000"]
MIG_UUID = "MIG-cccc3333-0000"


def _by_uuid(uuid):
    if uuid not in [*UUIDS, MIG_UUID]:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return uuid


def _capability(handle):
    if handle == MIG_UUID:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
    return 9, 0


FUNCTIONS = {
    "nvmlInit": lambda: None,
    "nvmlShutdown": lambda: None,
    "nvmlSystemGetDriverVersion": lambda: "535.10",
    "nvmlDeviceGetCount": lambda: len(UUIDS),
    "nvmlDeviceGetHandleByIndex": lambda index: UUIDS[index],
    "nvmlDeviceGetHandleByUUID": _by_uuid,
    "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda handle: UUIDS[1],
    "nvmlDeviceGetUUID": lambda handle: handle,
    "nvmlDeviceGetName": lambda handle: "Fake GPU",
    "nvmlDeviceGetCudaComputeCapability": _capability,
    "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=80 << 30),
    "nvmlDeviceGetEnforcedPowerLimit": lambda handle: 700_000 if handle == UUIDS[0] else 400_000,
    "nvmlDeviceGetMaxClockInfo": lambda handle, clock: 1980,
    "nvmlDeviceGetClockInfo": lambda handle, clock: 1200,
    "nvmlDeviceGetPowerUsage": lambda handle: 123_500,
    "nvmlDeviceGetTemperature": lambda handle, sensor: 40,
    "nvmlDeviceGetCurrentClocksEventReasons": lambda handle: 0x05,
    "nvmlDeviceGetMemoryBusWidth": lambda handle: 5120,
    "nvmlDeviceGetComputeRunningProcesses": lambda handle: ["ours", "another"],
}


def install(patch=setattr):
    for name, function in FUNCTIONS.items():
        patch(pynvml, name, function)


def raising(code):
    def query(*arguments):
        raise pynvml.NVMLError(code)

    return query
