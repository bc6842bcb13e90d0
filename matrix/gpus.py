"""Choose the GPU. It is handed on by UUID, since every layer numbers devices differently."""

import os
from dataclasses import dataclass
from typing import Any

import pynvml

from matrix.errors import NoGpuError, UsageError


@dataclass(frozen=True)
class HostGpu:
    uuid: str
    name: str
    capability: str


def choose_gpu(requested: str | None = None) -> HostGpu:
    """Take `--gpu`, else the first entry of CUDA_VISIBLE_DEVICES, else GPU 0."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NoGpuError(f"no NVIDIA driver was found ({error})") from error
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    wanted = (wanted if requested is None else requested).strip()
    try:
        if (handle := _find(wanted)) is not None:
            return _describe(handle)
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise NoGpuError(f"the NVIDIA driver cannot describe GPU {wanted!r} ({error})") from error
    finally:
        pynvml.nvmlShutdown()
    if count == 0:
        raise NoGpuError("the NVIDIA driver sees no GPU")
    if requested is not None:
        raise UsageError(f"--gpu {wanted!r} names none of the {count} GPUs in `nvidia-smi -L`")
    raise NoGpuError(f"CUDA_VISIBLE_DEVICES starts with {wanted!r}, which names no GPU")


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
    return HostGpu(uuid, pynvml.nvmlDeviceGetName(handle), f"{major}.{minor}")
