"""The `docker` runner."""

import contextlib
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import docker
import requests
from docker.errors import APIError, ImageNotFound, NotFound
from docker.models.containers import Container
from docker.types import Mount

from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.processes import Echo
from narrowbench.matrix.catalog.environments.locks import Lock
from narrowbench.matrix.runners import Ending, Installation, Launch, inside
from narrowbench.matrix.runners.archives import load_archive, save_archive
from narrowbench.matrix.runners.docker_engine import ENGINE_ERRORS, is_rootless
from narrowbench.matrix.runners.gpu_requests import GpuRequest, by_hook
from narrowbench.matrix.runners.recipe import build_image, image_tag

_REMOVAL_TIMEOUT_S = 60


def container_settings(
    image_id: str, launch: Launch, *, rootless: bool, request: GpuRequest = by_hook
) -> dict[str, Any]:
    for_gpu = request(launch.gpu.uuid) if launch.gpu else {}
    variables = inside.variables(launch) | for_gpu.get("environment", {})
    if launch.gpu:
        # Under WSL2 a container sees every card, whichever it asked for.
        variables["CUDA_VISIBLE_DEVICES"] = launch.gpu.uuid
        variables["NVIDIA_DRIVER_CAPABILITIES"] = "compute,utility"
    return for_gpu | {
        "image": image_id,
        "entrypoint": [inside.PYTHON],
        "command": [inside.STAGE, inside.EXCHANGE],
        "working_dir": inside.EXCHANGE,
        # A rootless engine maps its root to the calling user.
        "user": "0:0" if rootless else f"{os.getuid()}:{os.getgid()}",
        "environment": variables,
        "mounts": [
            Mount(target, str(source), type="bind", read_only=read_only)
            for source, target, read_only in inside.mounts(launch)
        ],
        "network_mode": "none",
        "hostname": "narrowbench",
        "shm_size": "2g",
        "init": True,
        # If the host is killed outright, the worker ends itself and the engine cleans up.
        "auto_remove": True,
        "labels": inside.labels(launch),
    }


class ContainerWorker:
    def __init__(self, container: Container, log: Path) -> None:
        self._container = container
        self._pump: threading.Thread | None = None
        try:
            output = container.attach(stream=True, logs=True)
            self._pump = threading.Thread(target=_copy_output, args=(output, log), daemon=True)
            self._pump.start()
            container.start()
        except BaseException:
            self.stop()
            raise

    def wait(self, seconds: float) -> Ending | None:
        try:
            return Ending(self._container.wait(timeout=seconds)["StatusCode"])
        except NotFound:
            return Ending(None)
        except (requests.Timeout, requests.ConnectionError):
            # The timeout limits only the HTTP read, and surfaces as either of these.
            return None

    def stop(self) -> None:
        # An API error here means that it has already ended, or that its removal has begun.
        with contextlib.suppress(APIError):
            self._container.kill()
        with contextlib.suppress(APIError):
            self._container.remove(force=True)
        with contextlib.suppress(*ENGINE_ERRORS):
            self._container.wait(condition="removed", timeout=_REMOVAL_TIMEOUT_S)
        if self._pump:
            self._pump.join(timeout=5)


def start_container(
    client: docker.DockerClient, settings: dict[str, Any], log: Path
) -> ContainerWorker:
    try:
        created = client.containers.create(**settings)
    except (KeyboardInterrupt, requests.Timeout):
        # The engine may have made it all the same.
        label = f"{inside.LABEL}={settings['labels'][inside.LABEL]}"
        for container in client.containers.list(all=True, filters={"label": label}):
            container.remove(force=True)
        raise
    return ContainerWorker(created, log)


def _copy_output(output: Iterable[bytes], log: Path) -> None:
    with log.open("ab", buffering=0) as file, contextlib.suppress(OSError, *ENGINE_ERRORS):
        for chunk in output:
            file.write(chunk)


class DockerRunner:
    kind = "docker"

    def __init__(
        self, client: docker.DockerClient, name: str, lock: Lock, request: GpuRequest = by_hook
    ) -> None:
        self._client, self._lock, self._request, self._image_id = client, lock, request, ""
        self.location = image_tag(name, lock)

    def _find(self) -> str | None:
        try:
            return str(self._client.images.get(self.location).id)
        except ImageNotFound:
            return None
        except ENGINE_ERRORS as error:
            raise SetupError(f"the Docker engine cannot show {self.location}: {error}") from error

    def is_built(self) -> bool:
        return self._find() is not None

    def build(self, echo: Echo) -> str:
        if not self.is_built():
            build_image("docker", self.location, self._lock, echo)
        if (found := self._find()) is None:
            raise SetupError(f"the Docker engine has no {self.location}, although it was built")
        return found

    def install(self, stage: Path, echo: Echo) -> Installation:
        self._image_id = self.build(echo)
        unstarted: dict[str, Any] = {"label": inside.LEASE_LABEL, "status": "created"}
        with contextlib.suppress(*ENGINE_ERRORS):
            for found in self._client.containers.list(True, filters=unstarted, ignore_removed=True):
                if inside.is_leftover(found.labels):
                    found.remove(force=True)
        return Installation(self._image_id.removeprefix("sha256:"), self._image_id)

    def export_to(self, folder: Path, echo: Echo) -> None:
        self.build(echo)
        save_archive("docker", self.location, folder, echo)

    def import_from(self, folder: Path, echo: Echo) -> None:
        load_archive("docker", self.location, folder, echo)

    def jit_cache_seen_by_worker(self, jit_cache: Path) -> str:
        return inside.JIT_CACHE

    def start(self, launch: Launch) -> ContainerWorker:
        try:
            settings = container_settings(
                self._image_id, launch, rootless=is_rootless(self._client), request=self._request
            )
            return start_container(self._client, settings, launch.log)
        except ENGINE_ERRORS as error:
            raise SetupError(f"the container did not start: {error}") from error
