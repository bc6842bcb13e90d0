"""The ways to ask Docker for a GPU. Which of them works depends on how it was installed."""

from collections.abc import Callable
from typing import Any

from docker.types import DeviceRequest

# From a GPU's UUID to a container's settings.
GpuRequest = Callable[[str], dict[str, Any]]


def by_hook(uuid: str) -> dict[str, Any]:
    return {"device_requests": [DeviceRequest(device_ids=[uuid], capabilities=[["gpu"]])]}


def _by_cdi(name: str) -> dict[str, Any]:
    return {"device_requests": [DeviceRequest(driver="cdi", device_ids=[f"nvidia.com/gpu={name}"])]}


def _by_runtime(uuid: str) -> dict[str, Any]:
    return {"runtime": "nvidia", "environment": {"NVIDIA_VISIBLE_DEVICES": uuid}}


# In the order in which they are tried, by the option of `docker run` that does the same.
GPU_REQUESTS: dict[str, GpuRequest] = {
    "--gpus": by_hook,
    "--device nvidia.com/gpu=UUID": _by_cdi,
    "--runtime nvidia": _by_runtime,
    # WSL2's CDI specification names no single card.
    "--device nvidia.com/gpu=all": lambda uuid: _by_cdi("all"),
}
