"""Reach a Docker engine."""

import docker
from docker.errors import DockerException
from requests import RequestException

from narrowbench.matrix.base.errors import SetupError

ENGINE_ERRORS = (DockerException, RequestException)
# Committing or removing a 10 GB container can be slow.
_REQUEST_TIMEOUT_S = 300


def connect() -> docker.DockerClient:
    try:
        return docker.from_env(timeout=_REQUEST_TIMEOUT_S)
    except ENGINE_ERRORS as error:
        raise SetupError(f"no Docker engine answers ({error})") from error


def is_rootless(client: docker.DockerClient) -> bool:
    return "name=rootless" in (client.info().get("SecurityOptions") or [])
