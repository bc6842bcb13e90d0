"""Stands in for the NVIDIA driver behind nvidia-ml-py."""

import os
import sys
from types import SimpleNamespace

import pynvml

from tests.support import ROOT, script

# A claim on a GPU holds across the host, so each process of tests needs its own cards.
_OWNER = os.environ.get("PYTEST_XDIST_WORKER", "0").removeprefix("gw").zfill(4)
UUIDS = [f"GPU-aaaa1111-{_OWNER}", f"GPU-bbbb2222-{_OWNER}"]
MIG_UUID = f"MIG-cccc3333-{_OWNER}"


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
    "nvmlSystemGetCudaDriverVersion": lambda: 12020,
    "nvmlDeviceGetCount": lambda: len(UUIDS),
    "nvmlDeviceGetHandleByIndex": lambda index: UUIDS[index],
    "nvmlDeviceGetHandleByUUID": _by_uuid,
    "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda handle: UUIDS[1],
    "nvmlDeviceGetUUID": lambda handle: handle,
    "nvmlDeviceGetName": lambda handle: "Fake GPU",
    "nvmlDeviceGetCudaComputeCapability": _capability,
    "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=80 << 30, used=0),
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


_WORKER = """
import runpy, sys
sys.path.append({root!r})
sys.path.insert(0, sys.argv[1])
import torch
from narrowbench.harness.measuring import bench
from tests.support import fake_nvml

def clash():
    raise RuntimeError("Error 803: system has unsupported display driver / cuda driver combination")

fake_nvml.install()
{hardware}
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
ON_THE_CPU = "cpu = bench.open_bench('cpu'); bench.open_bench = lambda *_: cpu"


def python_with(folder, name, hardware):
    """An interpreter whose workers have this driver, and first run the code in `hardware`."""
    program = folder / f"{name}.py"
    program.write_text(_WORKER.format(root=str(ROOT), hardware=hardware))
    return script(folder / name, f'exec {sys.executable} {program} "$@"')
