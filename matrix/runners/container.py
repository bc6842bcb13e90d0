"""The `docker` runner."""

import contextlib
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import docker
import requests
from docker.errors import APIError, NotFound
from docker.models.containers import Container
from docker.types import DeviceRequest, Mount

from matrix.commands import Echo
from matrix.config import Environment
from matrix.errors import SetupError
from matrix.locks import Lock
from matrix.runners import Installation, Launch
from matrix.runners.images import ENGINE_ERRORS, ensure_image

LABEL = "narrowbench.job"
_STAGE, _EXCHANGE, _JIT_CACHE = "/narrowbench/stage", "/narrowbench/job", "/narrowbench/cache"
_REMOVAL_TIMEOUT_S = 60


def container_settings(image_id: str, launch: Launch, *, rootless: bool) -> dict[str, Any]:
    """No variable of the host is passed on: its GPU numbers mean nothing in here."""
    gpus = [launch.gpu.uuid] if launch.gpu else []
    return {
        "image": image_id,
        "entrypoint": ["/opt/env/bin/python"],
        "command": [_STAGE, _EXCHANGE],
        "working_dir": _EXCHANGE,
        # A rootless engine maps its root to the calling user.
        "user": "0:0" if rootless else f"{os.getuid()}:{os.getgid()}",
        "environment": {
            # The UID has no passwd entry, and torch wants a name and a home for its caches.
            "USER": "narrowbench",
            "HOME": _JIT_CACHE,
            "TORCHINDUCTOR_CACHE_DIR": f"{_JIT_CACHE}/inductor",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
        },
        "mounts": [
            Mount(_STAGE, str(launch.stage), type="bind", read_only=True),
            Mount(_EXCHANGE, str(launch.exchange), type="bind"),
            Mount(_JIT_CACHE, str(launch.jit_cache), type="bind"),
        ],
        "device_requests": [DeviceRequest(device_ids=gpus, capabilities=[["gpu"]])] if gpus else [],
        "network_mode": "none",
        "hostname": "narrowbench",
        "shm_size": "2g",
        "init": True,
        # If the host is killed outright, the worker ends itself and the engine cleans up.
        "auto_remove": True,
        "labels": {LABEL: launch.exchange.name},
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

    def wait(self, seconds: float) -> str | None:
        try:
            return f"exit status {self._container.wait(timeout=seconds)['StatusCode']}"
        except NotFound:
            return "an unknown exit status"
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


def _copy_output(output: Iterable[bytes], log: Path) -> None:
    with log.open("ab", buffering=0) as file, contextlib.suppress(OSError, *ENGINE_ERRORS):
        for chunk in output:
            file.write(chunk)


class DockerRunner:
    kind = "docker"

    def __init__(self, client: docker.DockerClient, env: Environment, lock: Lock) -> None:
        self._client, self._env, self._lock = client, env, lock
        self._image_id = ""

    def install(self, stage: Path, echo: Echo) -> Installation:
        self._image_id = ensure_image(self._client, self._env, self._lock, echo)
        return Installation(self._image_id.removeprefix("sha256:"), self._image_id)

    def jit_cache_seen_by_worker(self, jit_cache: Path) -> str:
        return _JIT_CACHE

    def start(self, launch: Launch) -> ContainerWorker:
        try:
            rootless = "name=rootless" in (self._client.info().get("SecurityOptions") or [])
            settings = container_settings(self._image_id, launch, rootless=rootless)
            return ContainerWorker(self._create(settings), launch.log)
        except ENGINE_ERRORS as error:
            raise SetupError(f"the container did not start: {error}") from error

    def _create(self, settings: dict[str, Any]) -> Container:
        try:
            return self._client.containers.create(**settings)
        except (KeyboardInterrupt, requests.Timeout):
            # The engine may have made it all the same.
            label = f"{LABEL}={settings['labels'][LABEL]}"
            for container in self._client.containers.list(all=True, filters={"label": label}):
                container.remove(force=True)
            raise
