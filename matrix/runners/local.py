"""Runners whose workers are child processes: `venv` and `existing`."""

import hashlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import SetupError, UsageError
from narrowbench.matrix.base.package_index import URL_VARIABLE, package_index
from narrowbench.matrix.base.processes import Echo, run_command
from narrowbench.matrix.base.uv_program import uv_program
from narrowbench.matrix.base.workspace import holding, workspace
from narrowbench.matrix.catalog.environments.locks import LOCK_FILE, SOURCE_LOCK_FILE, Lock
from narrowbench.matrix.runners import Installation, Launch
from narrowbench.matrix.runners.child import ChildWorker
from narrowbench.matrix.runners.pythons import ONLY_WHEELS, PythonSearch

# These would replace locked packages or compilers with the host's.
_LEAKY_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "PYTHONHOME", "PYTHONPATH", "VIRTUAL_ENV")
_WHEELS = "wheels"


class ExistingRunner:
    """An interpreter that the user names, with the user's own variables."""

    kind = "existing"

    def __init__(self, python: Path) -> None:
        self.python = python

    def _variables(self) -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if name != URL_VARIABLE}

    def is_built(self) -> bool:
        return True

    def install(self, stage: Path, echo: Echo) -> Installation:
        purpose = f"starting {self.python}"
        command: list[str | Path] = [self.python, stage, "--fingerprint"]
        output = run_command(purpose, command, variables=self._variables())
        fingerprint = re.search(r"^fingerprint (\w+)$", output, flags=re.MULTILINE)
        if fingerprint is None:
            raise SetupError(f"{self.python} did not behave as a Python interpreter")
        return Installation(fingerprint[1])

    def jit_cache_seen_by_worker(self, jit_cache: Path) -> str:
        return str(jit_cache)

    def start(self, launch: Launch) -> ChildWorker:
        visible = {"CUDA_VISIBLE_DEVICES": launch.gpu.uuid if launch.gpu else ""}
        variables = self._variables() | visible | launch.variables
        variables |= {name: str(folder) for name, folder in launch.downloads.items()}
        command: list[str | Path] = [*launch.prefix, self.python, launch.stage, launch.exchange]
        return ChildWorker(command, launch, variables)


class VenvRunner(ExistingRunner):
    """A virtual environment that uv fills from the lock."""

    kind = "venv"

    def __init__(self, name: str, lock: Lock) -> None:
        key = hashlib.sha256(f"{lock.digest} {sys.base_prefix} {sys.version}".encode()).hexdigest()
        self._name, self._lock = name, lock
        self._folder = paths.cache_root() / "venvs" / f"{name}-{key[:12]}"
        self.location = str(self._folder)
        super().__init__(self._folder / "bin" / "python")

    def _variables(self) -> dict[str, str]:
        return {k: v for k, v in super()._variables().items() if k not in _LEAKY_VARIABLES}

    def python_search(self, sources: Sequence[str] = ()) -> PythonSearch:
        variables = self._variables() | package_index().variables()
        return PythonSearch(self._name, self._lock, variables, sources)

    def is_built(self) -> bool:
        return (self._folder / ".complete").exists() and self.python.exists()

    def build(self, echo: Echo) -> str:
        self._provide([], echo)
        return f"sha256:{self._lock.digest}"

    def install(self, stage: Path, echo: Echo) -> Installation:
        self.build(echo)
        return super().install(stage, echo)

    def export_to(self, folder: Path, echo: Echo) -> None:
        if build := self._lock.source_build:
            raise UsageError(
                f"{self._name} compiles {', '.join(build.packages)}, which has no wheel; export "
                "its image instead, with --runner docker, podman or apptainer"
            )
        # uv cannot download without installing.
        pip = [sys.executable, "-m", "pip", "--python", str(self.python_search().provide(echo))]
        download = [*pip, "download", "--no-deps", "--no-input"]
        with workspace() as locks:
            self._lock.write_files(locks)
            run_command(
                f"downloading {self._name}",
                [*download, *ONLY_WHEELS, "--dest", folder / _WHEELS, "-r", locks / LOCK_FILE],
                echo,
                os.environ | package_index().variables(),
            )

    def import_from(self, folder: Path, echo: Echo) -> None:
        wheels = (folder / _WHEELS).absolute().as_uri()
        # Without its cache, uv hashes these very files.
        self._provide(["--offline", "--no-index", "--no-cache", "--find-links", wheels], echo)

    def _provide(self, sources: list[str], echo: Echo) -> None:
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        with holding(Path(f"{self._folder}.lock")):
            if not self.is_built():
                with workspace() as locks:
                    self._lock.write_files(locks)
                    self._fill(locks, sources, echo)
                (self._folder / ".complete").touch()

    def _fill(self, locks: Path, sources: list[str], echo: Echo) -> None:
        uv, purpose = uv_program(), f"installing {self._name}"
        variables = self._variables() | package_index().variables()
        base = self.python_search(sources).provide(echo)
        echo(
            f"{purpose} into {self._folder}{'' if sources else '; this downloads several GB, once'}"
        )
        create = ["venv", "-q", "--allow-existing", "--no-project", "--python", str(base)]
        run_command(purpose, [uv, *create, self._folder], echo)
        sync = ["pip", "sync", *ONLY_WHEELS, *sources, "--python", str(self.python)]
        run_command(purpose, [uv, *sync, LOCK_FILE], echo, variables, locks)
        if build := self._lock.source_build:
            echo(f"compiling {', '.join(build.packages)}; this can take half an hour, once")
            install = ["pip", "install", "--require-hashes", "--no-deps", "--no-build-isolation"]
            # uv would reuse a wheel that was built against another torch.
            options = ["--no-cache", "--python", str(self.python), "-r", SOURCE_LOCK_FILE]
            run_command(purpose, [uv, *install, *options], echo, variables | build.variables, locks)
