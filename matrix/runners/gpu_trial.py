"""Learn whether Docker can reach a GPU, by starting CUDA in a container that is like a worker's."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import docker
from docker.errors import ImageNotFound

from narrowbench.harness.records.job import LEASE_FILE
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.workspace import holding, workspace
from narrowbench.matrix.runners import HostGpu, Launch
from narrowbench.matrix.runners.container import container_settings, start_container
from narrowbench.matrix.runners.docker_engine import ENGINE_ERRORS, is_rootless
from narrowbench.matrix.runners.gpu_requests import GPU_REQUESTS, GpuRequest
from narrowbench.matrix.runners.recipe import base_image

_TIMEOUT_S = 60
# It makes no context, so it disturbs nobody who is timing. Writing the file tries the mounts.
_PROGRAM = """
import ctypes, sys
if status := ctypes.CDLL("libcuda.so.1").cuInit(0):
    sys.exit(f"CUDA did not start: error {status}")
open("reached", "w").close()
"""


def working_request(client: docker.DockerClient, gpu: HostGpu, tags: Iterable[str]) -> str:
    """Give a key of GPU_REQUESTS. `tags` name images that will do, if any is built."""
    image, refusals = _image(client, tags), []
    for name, request in GPU_REQUESTS.items():
        if (refusal := _try(client, image, gpu, request)) is None:
            return name
        refusals.append(f"\n  {name}: {refusal}")
    raise SetupError(f"CUDA started in no trial container:{''.join(refusals)}")


def _image(client: docker.DockerClient, tags: Iterable[str]) -> str:
    try:
        for tag in (*tags, base_image()):
            with contextlib.suppress(ImageNotFound):
                return str(client.images.get(tag).id)
        # A build would begin by pulling it, and it is small.
        return str(client.images.pull(base_image()).id)
    except ENGINE_ERRORS as error:
        raise SetupError(f"Docker cannot get the base image: {_cause(error)}") from error


def _try(client: docker.DockerClient, image: str, gpu: HostGpu, request: GpuRequest) -> str | None:
    with workspace() as stage:
        exchange = stage.with_name(f"trial-{stage.parent.name}")
        launch = Launch(stage, exchange, stage.with_name("cache"), exchange / "log", gpu)
        for folder in (stage, exchange, launch.jit_cache):
            folder.mkdir()
        (stage / "__main__.py").write_text(_PROGRAM, encoding="utf-8")
        launch.log.touch()
        try:
            settings = container_settings(
                image, launch, rootless=is_rootless(client), request=request
            )
            with holding(exchange / LEASE_FILE):
                worker = start_container(client, settings | {"entrypoint": ["python3"]}, launch.log)
                try:
                    ending = worker.wait(_TIMEOUT_S)
                finally:
                    worker.stop()
        except ENGINE_ERRORS as error:
            return _cause(error)
        if (exchange / "reached").exists():
            return None
        silence = f"it ended with {ending}" if ending else f"no answer within {_TIMEOUT_S} s"
        return _last_line(launch.log) or silence


def _last_line(log: Path) -> str:
    return log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]


def _cause(error: Exception) -> str:
    """Give the engine's own words for an error, without the request's URL."""
    return " ".join(str(getattr(error, "explanation", None) or error).split())
