"""Choose GPUs. They are handed on by UUID, since every layer numbers devices differently."""

import errno
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pynvml

from narrowbench.harness.records.cells import Device
from narrowbench.matrix.base.errors import NoGpuError, StoppedError, UsageError
from narrowbench.matrix.runners import HostGpu

_POLL_S = 0.2


def find_gpus(device: Device, requested: str | None) -> list[HostGpu]:
    """Read `--gpu`. A CPU run has none."""
    if device == "cpu":
        if requested is not None:
            raise UsageError("--gpu contradicts --device cpu")
        return []
    try:
        if requested is not None and requested.strip().lower() == "all":
            gpus = _visible_gpus()
        else:
            names = [None] if requested is None else requested.split(",")
            gpus = [choose_gpu(name) for name in names]
    except NoGpuError as error:
        raise NoGpuError(
            f"cannot benchmark without a GPU: {error}. "
            "For the CPU demo, run `nox` or `narrowbench run torch --device cpu`, which takes "
            "your --kernel too."
        ) from error
    if len(models := dict.fromkeys(gpu.name for gpu in gpus)) > 1:
        raise UsageError(f"a run has one GPU model, but --gpu names {' and '.join(models)}")
    return list(dict.fromkeys(gpus))


@contextmanager
def claim(
    gpu: HostGpu | None, say: Callable[[str], None], stop: threading.Event | None = None
) -> Iterator[None]:
    """Wait until no other narrowbench command on this host has the GPU, and keep them off it.

    The lock is the name of a socket that never listens. Unlike a file, it needs no folder that
    all users can write to, and nothing can delete it or leave it behind.
    """
    with socket.socket(socket.AF_UNIX) as lock:
        is_announced = False
        while gpu and not _bind(lock, gpu):
            if not is_announced:
                say(f"Waiting for {gpu.label}, which another narrowbench command is using.")
                is_announced = True
            if (stop or threading.Event()).wait(_POLL_S):
                raise StoppedError
        yield


def is_claimed(gpu: HostGpu) -> bool:
    with socket.socket(socket.AF_UNIX) as lock:
        return not _bind(lock, gpu)


def _bind(lock: socket.socket, gpu: HostGpu) -> bool:
    try:
        lock.bind(f"\0narrowbench-{gpu.uuid}")
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


@contextmanager
def driver() -> Iterator[None]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NoGpuError(f"no NVIDIA driver was found ({error})") from error
    try:
        yield
    except pynvml.NVMLError as error:
        raise NoGpuError(f"the NVIDIA driver cannot describe the GPU ({error})") from error
    finally:
        pynvml.nvmlShutdown()


def used_bytes(gpu: HostGpu | None) -> int:
    """Give the memory that all processes hold on a GPU, or 0 if the driver will not say."""
    if gpu:
        with suppress(NoGpuError), driver():
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
            return int(pynvml.nvmlDeviceGetMemoryInfo(handle).used)
    return 0


def choose_gpu(requested: str | None = None) -> HostGpu:
    """Take `--gpu`, else the first entry of CUDA_VISIBLE_DEVICES, else GPU 0."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    wanted = (wanted if requested is None else requested).strip()
    with driver():
        if (handle := _find(wanted)) is not None:
            return _describe(handle)
        count = pynvml.nvmlDeviceGetCount()
    if count == 0:
        raise NoGpuError("the NVIDIA driver sees no GPU")
    if requested is not None:
        raise UsageError(f"--gpu {wanted!r} names none of the {count} GPUs in `nvidia-smi -L`")
    raise NoGpuError(f"CUDA_VISIBLE_DEVICES starts with {wanted!r}, which names no GPU")


def _visible_gpus() -> list[HostGpu]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    with driver():
        if visible is None:
            handles = [_find(str(index)) for index in range(pynvml.nvmlDeviceGetCount())]
        else:
            # As in CUDA, the list ends at the first entry that names nothing.
            handles = [*(_find(name.strip()) for name in visible.split(",")), None]
            handles = handles[: handles.index(None)]
        gpus = [_describe(handle) for handle in handles if handle is not None]
    return gpus or [choose_gpu()]


def _find(wanted: str) -> Any | None:
    if wanted.startswith("MIG-"):
        return pynvml.nvmlDeviceGetHandleByUUID(wanted)
    matches = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError_NoPermission:  # Another user's card on a shared host.
            continue
        # CUDA accepts any unique prefix of a UUID.
        by_uuid = wanted.startswith("GPU-") and pynvml.nvmlDeviceGetUUID(handle).startswith(wanted)
        if by_uuid or wanted == str(index):
            matches.append(handle)
    return matches[0] if len(matches) == 1 else None


def _describe(handle: Any) -> HostGpu:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    is_slice = uuid.startswith("MIG-")
    card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if is_slice else handle
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    code = pynvml.nvmlSystemGetCudaDriverVersion()
    cuda = code // 1000, code % 1000 // 10
    return HostGpu(uuid, pynvml.nvmlDeviceGetName(handle), f"{major}.{minor}", cuda)
