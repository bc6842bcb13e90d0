"""The `apptainer` runner. Its image is one file in the cache, which a cluster's nodes can share."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.processes import Echo, run_command
from narrowbench.matrix.base.workspace import holding
from narrowbench.matrix.catalog.environments.locks import Lock
from narrowbench.matrix.runners import Installation, Launch, inside, recipe
from narrowbench.matrix.runners.child import ChildWorker

_EXPORTED = "image.sif"
_CLEAN_UP_S = 30


def exec_command_line(image: Path, launch: Launch) -> list[str]:
    # --nv shows every card, so the variable picks one.
    variables = inside.variables(launch) | {
        "CUDA_VISIBLE_DEVICES": launch.gpu.uuid if launch.gpu else ""
    }
    return [
        *["apptainer", "exec", "--containall", "--no-home", "--no-eval", "--net", "--network=none"],
        *(["--nv"] if launch.gpu else []),
        # /tmp would otherwise be 64 MB, and nvcc needs more.
        f"--workdir={launch.exchange / 'apptainer'}",
        *inside.mount_options(inside.mounts(launch)),
        *[f"--pwd={inside.EXCHANGE}", str(image)],
        # Apptainer's own --env refuses HOME.
        *["env", *(f"{name}={value}" for name, value in variables.items())],
        # A worker that loses its host kills its process group, which must not hold Apptainer.
        *["setsid", "--wait", inside.PYTHON, inside.STAGE, inside.EXCHANGE],
    ]


def base_source(base: str) -> tuple[str, str]:
    """Give the definition's Bootstrap and From."""
    if (path := Path(base).expanduser()).is_file():
        return ("docker-archive" if path.suffix == ".tar" else "localimage"), str(path.absolute())
    if recipe.chosen_base() and shutil.which("docker"):
        inspect = ["docker", "image", "inspect", base]
        if subprocess.run(inspect, capture_output=True, check=False).returncode == 0:
            return "docker-daemon", base if ":" in base.rpartition("/")[2] else f"{base}:latest"
    # Apptainer takes a tag or a digest, but not both.
    return "docker", re.sub(r":[\w.-]+@", "@", base)


class ApptainerWorker(ChildWorker):
    def stop(self) -> None:
        # Killed outright, Apptainer would leave the FUSE process that serves its image.
        self._process.terminate()
        self.wait(_CLEAN_UP_S)
        super().stop()


class ApptainerRunner:
    kind = "apptainer"

    def __init__(self, name: str, lock: Lock) -> None:
        if shutil.which("apptainer") is None:
            raise SetupError("apptainer is not on the PATH; a cluster may need `module load` first")
        self._lock = lock
        self._image = paths.cache_root() / "images" / f"{name}-{recipe.image_key(lock)}.sif"
        # Kept, since hashing several GB would slow every start.
        self._digest = self._image.with_suffix(".sha256")
        self.location = str(self._image)

    def is_built(self) -> bool:
        return self._image.is_file() and self._digest.is_file()

    def build(self, echo: Echo) -> str:
        self._provide(lambda draft: self._build(draft, echo))
        return f"sha256:{self._digest.read_text(encoding='ascii')}"

    def _provide(self, write: Callable[[Path], object]) -> None:
        self._image.parent.mkdir(parents=True, exist_ok=True)
        draft = self._image.with_suffix(".draft")
        with holding(self._image.with_suffix(".lock")):
            if self.is_built():
                return
            try:
                write(draft)
                with draft.open("rb") as file:
                    self._digest.write_text(hashlib.file_digest(file, "sha256").hexdigest())
                draft.replace(self._image)
            finally:
                draft.unlink(missing_ok=True)

    def _build(self, target: Path, echo: Echo) -> None:
        purpose = f"building {self._image.name}"
        bootstrap, base = base_source(recipe.base_image())
        with recipe.prepared(self._lock) as build:
            if Path(base).is_absolute():  # The definition stays in the image, and names no folder.
                (build.context / "base").symlink_to(base)
                base = "base"
            text = recipe.definition(build, bootstrap, base)
            (build.context / "recipe.def").write_text(text, encoding="utf-8")
            secrets = [(build.secrets[0].parent, recipe.SECRETS, True)] if build.secrets else []
            command = ["apptainer", "build", "--force", *inside.mount_options(secrets)]
            # These are meant for containers that run, and would be mounted in the build too.
            variables = {k: v for k, v in os.environ.items() if not k.startswith("APPTAINER_BIND")}
            echo(f"{purpose}; this downloads several GB, once")
            run_command(purpose, [*command, target, "recipe.def"], echo, variables, build.context)

    def install(self, stage: Path, echo: Echo) -> Installation:
        image_id = self.build(echo)
        return Installation(image_id.removeprefix("sha256:"), image_id)

    def export_to(self, folder: Path, echo: Echo) -> None:
        self.build(echo)
        shutil.copyfile(self._image, folder / _EXPORTED)

    def import_from(self, folder: Path, echo: Echo) -> None:
        self._provide(lambda draft: shutil.copyfile(folder / _EXPORTED, draft))

    def jit_cache_seen_by_worker(self, jit_cache: Path) -> str:
        return inside.JIT_CACHE

    def start(self, launch: Launch) -> ApptainerWorker:
        (launch.exchange / "apptainer").mkdir()
        return ApptainerWorker(exec_command_line(self._image, launch), launch, dict(os.environ))
