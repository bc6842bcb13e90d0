"""Runners whose workers are child processes: `venv` and `existing`."""

import contextlib
import fcntl
import hashlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

from matrix import paths
from matrix.commands import Echo, run_command
from matrix.config import Environment
from matrix.errors import SetupError
from matrix.locks import LOCK_FILE, SOURCE_LOCK_FILE, Lock
from matrix.runners import Installation, Launch

# These would replace locked packages or compilers with the host's.
_LEAKY_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "PYTHONHOME", "PYTHONPATH", "VIRTUAL_ENV")


class ChildWorker:
    def __init__(self, python: Path, launch: Launch, variables: dict[str, str]) -> None:
        visible = {"CUDA_VISIBLE_DEVICES": launch.gpu.uuid if launch.gpu else ""}
        with launch.log.open("ab") as log:
            self._process = subprocess.Popen(
                [*launch.prefix, python, launch.stage, launch.exchange],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=variables | visible | {"PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )

    def wait(self, seconds: float) -> str | None:
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        if status < 0:
            return f"signal {-status}, {signal.strsignal(-status)}"
        return f"exit status {status}"

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class ExistingRunner:
    """An interpreter that the user names, with the user's own variables."""

    kind = "existing"

    def __init__(self, python: Path) -> None:
        self._python = python

    def _variables(self) -> dict[str, str]:
        return dict(os.environ)

    def install(self, stage: Path, echo: Echo) -> Installation:
        purpose = f"starting {self._python}"
        command: list[str | Path] = [self._python, stage, "--fingerprint"]
        output = run_command(purpose, command, variables=self._variables())
        fingerprint = re.search(r"^fingerprint (\w+)$", output, flags=re.MULTILINE)
        if fingerprint is None:
            raise SetupError(f"{self._python} did not behave as a Python interpreter")
        return Installation(fingerprint[1])

    def jit_cache_seen_by_worker(self, jit_cache: Path) -> str:
        return str(jit_cache)

    def start(self, launch: Launch) -> ChildWorker:
        try:
            return ChildWorker(self._python, launch, self._variables())
        except OSError as error:
            raise SetupError(f"starting {self._python} failed: {error}") from error


class VenvRunner(ExistingRunner):
    """A virtual environment that uv fills from the lock."""

    kind = "venv"

    def __init__(self, env: Environment, lock: Lock) -> None:
        key = hashlib.sha256(f"{lock.digest} {sys.base_prefix} {sys.version}".encode()).hexdigest()
        self._env = env
        self._folder = paths.cache_root() / "venvs" / f"{env.name}-{key[:12]}"
        super().__init__(self._folder / "bin" / "python")

    def _variables(self) -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if name not in _LEAKY_VARIABLES}

    def install(self, stage: Path, echo: Echo) -> Installation:
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        complete = self._folder / ".complete"
        with Path(f"{self._folder}.lock").open("w") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)
            if not (complete.exists() and self._python.exists()):
                self._fill(echo)
                complete.touch()
        return super().install(stage, echo)

    def _fill(self, echo: Echo) -> None:
        uv, purpose = find_uv_bin(), f"installing {self._env.name}"
        echo(f"{purpose} into {self._folder}; this downloads several GB, once")
        create = ["venv", "-q", "--allow-existing", "--no-project", "--python", sys.executable]
        run_command(purpose, [uv, *create, self._folder], echo)
        sync = ["pip", "sync", "--require-hashes", "--only-binary", ":all:", "--python"]
        run_command(purpose, [uv, *sync, self._python, self._env.folder / LOCK_FILE], echo)
        if build := self._env.source_build:
            echo(f"compiling {', '.join(build.packages)}; this can take half an hour, once")
            install = ["pip", "install", "--require-hashes", "--no-deps", "--no-build-isolation"]
            # uv would reuse a wheel that was built against another torch.
            options = ["--no-cache", "--python", str(self._python), "--requirement"]
            run_command(
                purpose,
                [uv, *install, *options, self._env.folder / SOURCE_LOCK_FILE],
                echo,
                variables=self._variables() | build.variables,
            )
