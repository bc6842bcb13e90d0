"""The `podman` runner. A rootless Podman maps the container's root to the calling user."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.processes import Echo
from narrowbench.matrix.catalog.environments.locks import Lock
from narrowbench.matrix.runners import Installation, Launch, inside
from narrowbench.matrix.runners.archives import load_archive, save_archive
from narrowbench.matrix.runners.child import ChildWorker
from narrowbench.matrix.runners.recipe import build_image, image_tag

_REMOVE = ["rm", "--force", "--ignore", "--time=0"]


def run_command_line(image_id: str, launch: Launch) -> list[str]:
    return [
        *["podman", "run", "--rm", f"--name={_name(launch)}", "--pull=never", "--user=0:0"],
        *["--network=none", "--hostname=narrowbench", "--http-proxy=false", "--shm-size=2g"],
        # SELinux would deny both the mounts and the GPU.
        "--security-opt=label=disable",
        *([f"--device=nvidia.com/gpu={launch.gpu.uuid}"] if launch.gpu else []),
        *(f"--label={name}={value}" for name, value in inside.labels(launch).items()),
        *(f"--env={name}={value}" for name, value in inside.variables(launch).items()),
        *inside.mount_options(inside.mounts(launch)),
        *[f"--workdir={inside.EXCHANGE}", f"--entrypoint={inside.PYTHON}"],
        *[image_id, inside.STAGE, inside.EXCHANGE],
    ]


def _name(launch: Launch) -> str:
    return f"narrowbench-{launch.exchange.name}"


def _query(*arguments: str) -> str | None:
    """Run podman, and give its stdout, or None if it fails.

    Podman's warnings go to stderr, and must not be taken for its answer.
    """
    done = subprocess.run(["podman", *arguments], capture_output=True, text=True, check=False)
    return None if done.returncode else done.stdout.strip()


class PodmanWorker(ChildWorker):
    def __init__(self, image_id: str, launch: Launch) -> None:
        self._name = _name(launch)
        super().__init__(run_command_line(image_id, launch), launch, dict(os.environ))

    def stop(self) -> None:
        # The container is not in the process group of the command that started it.
        super().stop()
        _query(*_REMOVE, self._name)


class PodmanRunner:
    kind = "podman"

    def __init__(self, name: str, lock: Lock) -> None:
        if shutil.which("podman") is None:
            raise SetupError("podman is not on the PATH")
        self._lock, self._image_id = lock, ""
        # Without a host, the name could be taken for one in a registry.
        self.location = f"localhost/{image_tag(name, lock)}"

    def _find(self) -> str | None:
        return _query("image", "inspect", "--format={{.Id}}", self.location)

    def is_built(self) -> bool:
        return self._find() is not None

    def build(self, echo: Echo) -> str:
        if not self.is_built():
            build_image("podman", self.location, self._lock, echo)
        if (found := self._find()) is None:
            raise SetupError(f"Podman cannot show the image {self.location}")
        return f"sha256:{found.removeprefix('sha256:')}"

    def install(self, stage: Path, echo: Echo) -> Installation:
        image_id = self.build(echo)
        self._image_id = image_id.removeprefix("sha256:")
        listed = _query("ps", "--all", f"--filter=label={inside.LEASE_LABEL}", "--format=json")
        for container in json.loads(listed or "[]"):
            if container["State"] != "running" and inside.is_leftover(container["Labels"]):
                _query(*_REMOVE, container["Id"])
        return Installation(self._image_id, image_id)

    def export_to(self, folder: Path, echo: Echo) -> None:
        self.build(echo)
        save_archive("podman", self.location, folder, echo)

    def import_from(self, folder: Path, echo: Echo) -> None:
        load_archive("podman", self.location, folder, echo)

    def jit_cache_seen_by_worker(self, jit_cache: Path) -> str:
        return inside.JIT_CACHE

    def start(self, launch: Launch) -> PodmanWorker:
        return PodmanWorker(self._image_id, launch)
