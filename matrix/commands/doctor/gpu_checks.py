"""What the driver says."""

import re

import pynvml

from narrowbench.matrix.base.errors import NoGpuError
from narrowbench.matrix.catalog.environments.locks import Lock
from narrowbench.matrix.commands.doctor.findings import Finding, failed, fine, warning
from narrowbench.matrix.execution.gpus import driver, is_claimed
from narrowbench.matrix.runners import HostGpu

# The first driver of each CUDA major version. It runs every minor version, but cannot compile the
# PTX of a later one.
_FIRST_DRIVERS = {12: 525, 13: 580}


def no_gpu(error: NoGpuError) -> Finding:
    fix = (
        "Install the NVIDIA driver, or check CUDA_VISIBLE_DEVICES. GPUs of AMD, Intel, Apple and "
        "other makers are not supported. On a cluster, use `srun --gres=gpu:1 narrowbench doctor`. "
        "Without a GPU, try `--device cpu`."
    )
    return failed("GPU", str(error.__cause__ or error), fix)


def examine(gpus: list[HostGpu], locks: dict[str, Lock]) -> list[Finding]:
    with driver():
        version, code = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion()
        offered = code // 1000, code % 1000 // 10
        summary = f"{gpus[0].name}, compute capability {gpus[0].capability}, driver {version}"
        return [
            fine("GPU", summary),
            *(_driver_fits(name, lock, offered) for name, lock in locks.items()),
            *map(_other_processes, gpus),
        ]


def locked_cuda(lock: Lock) -> tuple[int, int] | None:
    found = re.search(r"^nvidia-cuda-runtime(?:-cu\d+)?==(\d+)\.(\d+)", lock.text, re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else None


def _driver_fits(name: str, lock: Lock, offered: tuple[int, int]) -> Finding:
    check, needed = f"Driver for {name}", locked_cuda(lock)
    if needed is None:
        return warning(check, "its lock has no CUDA runtime", "Pin a CUDA build of torch.")
    detail = "it has CUDA {}.{}, and the driver {}.{}".format(*needed, *offered)
    if needed[0] > offered[0]:
        first = _FIRST_DRIVERS.get(needed[0], f"one for CUDA {needed[0]}")
        fix = f"Upgrade the driver to {first} or later, or give a build for this one with --python."
        return failed(check, detail, fix)
    if needed > offered:
        return warning(check, detail, "If a kernel fails with a PTX error, upgrade the driver.")
    return fine(check, detail)


def _other_processes(gpu: HostGpu) -> Finding:
    check = f"Other processes on {gpu.label}"
    if is_claimed(gpu):
        return warning(check, "another narrowbench command has it", "A run will wait its turn.")
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        pids = [str(item.pid) for item in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]
    except pynvml.NVMLError as error:
        return warning(check, f"the driver does not say ({error})", "Look at `nvidia-smi`.")
    if pids:
        fix = "They would spoil the times. End them, or choose another card with --gpu."
        return failed(check, f"PID {', '.join(pids)}", fix)
    return fine(check, "none")
