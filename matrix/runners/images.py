"""Reach a Docker engine, and build an environment's image."""

import hashlib
import os
import shutil
from pathlib import Path

import docker
from docker.errors import DockerException, ImageNotFound
from requests import RequestException

from matrix import paths
from matrix.commands import Echo, run_command
from matrix.config import Environment
from matrix.errors import SetupError
from matrix.locks import Lock

ENGINE_ERRORS = (DockerException, RequestException)
RECIPE = paths.RECIPES / "Dockerfile"
# Committing or removing a 10 GB container can be slow.
_REQUEST_TIMEOUT_S = 300


def connect() -> docker.DockerClient:
    try:
        return docker.from_env(timeout=_REQUEST_TIMEOUT_S)
    except ENGINE_ERRORS as error:
        raise SetupError(f"no Docker engine answers ({error})") from error


def can_pass_gpus(client: docker.DockerClient) -> bool:
    """Docker grants GPU requests through the NVIDIA Container Toolkit."""
    has_hook = shutil.which("nvidia-container-runtime-hook") or shutil.which("nvidia-cdi-hook")
    return bool(has_hook) or "nvidia" in client.info().get("Runtimes", {})


def base_image() -> str | None:
    return os.environ.get("NARROWBENCH_BASE_IMAGE") or None


def image_tag(env: Environment, lock: Lock) -> str:
    """Name the image after all that goes into it, so that any change builds a new one."""
    contents = f"{lock.digest}\0{RECIPE.read_text(encoding='utf-8')}\0{base_image()}"
    return f"narrowbench/{env.name}:{hashlib.sha256(contents.encode()).hexdigest()[:12]}"


def ensure_image(client: docker.DockerClient, env: Environment, lock: Lock, echo: Echo) -> str:
    """Give the image's ID, building it first if there is none for this lock."""
    tag = image_tag(env, lock)
    try:
        try:
            return str(client.images.get(tag).id)
        except ImageNotFound:
            _build(env, tag, echo)
        return str(client.images.get(tag).id)
    except ENGINE_ERRORS as error:
        raise SetupError(f"the Docker engine cannot show the image {tag}: {error}") from error


def _build(env: Environment, tag: str, echo: Echo) -> None:
    # The CLI builds, because the SDK cannot use BuildKit.
    command: list[str | Path] = ["docker", "build", "--force-rm", "--tag", tag, "--file", RECIPE]
    if base := base_image():
        command += ["--build-arg", f"BASE_IMAGE={base}"]
    echo(f"building {tag}; this downloads several GB, once")
    run_command(f"building {tag}", [*command, env.folder], echo)
