"""Find a Python on which a lock's wheels install, before any of them is downloaded."""

import bisect
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.processes import Echo, run_command
from narrowbench.matrix.base.uv_program import uv_program
from narrowbench.matrix.catalog.environments.locks import LOCK_FILE, Lock

ONLY_WHEELS = ["--require-hashes", "--only-binary", ":all:"]
# The locks are tested on these. A newer Python may have every wheel, and still no torch.compile.
TESTED = ("3.12", "3.11")
HOST = platform.python_version().rpartition(".")[0]
# The minor versions of glibc 2 for which uv can resolve.
_GLIBCS = [28, *range(31, 41)]
_USE_AN_IMAGE = "--runner docker, podman or apptainer"


class MisfitError(SetupError):
    """The index answered, and its wheels are not for this machine."""


class PythonSearch:
    """`sources` are uv's options for where the wheels lie, if not in the index."""

    def __init__(
        self, name: str, lock: Lock, variables: dict[str, str], sources: Sequence[str] = ()
    ) -> None:
        self._name, self._lock, self._variables, self._sources = name, lock, variables, sources
        self._objections: dict[tuple[str, ...], str | None] = {}

    def provide(self, echo: Echo) -> Path:
        if python := self.installed():
            return python
        failure = "there is no network"
        if (wanted := self.wanted()) in TESTED and "--offline" not in self._sources:
            echo(f"fetching Python {wanted} for {self._name}")
            try:
                return self._fetch(wanted)
            except SetupError as error:
                failure = str(error)
        if self._fits(HOST):
            echo(f"using Python {HOST}, on which {self._name} is not tested; {TESTED[0]} is")
            return Path(sys.executable)
        raise MisfitError(
            f"{self._name} lacks wheels for Python {HOST}. Put python{wanted} on the PATH, with "
            f"its headers, or use {_USE_AN_IMAGE}. It could not be fetched: {failure}"
        )

    def installed(self) -> Path | None:
        """Find a tested Python that fits, and is on this machine already."""
        if HOST in TESTED and self._fits(HOST):
            return Path(sys.executable)
        found = (python for v in TESTED if self._fits(v) for python in self._find(v))
        return next(filter(has_headers, found), None)

    def wanted(self) -> str:
        """Give the best Python version that fits, whether or not it is here."""
        if version := next(filter(self._fits, (*TESTED, HOST)), None):
            return version
        have, version = " ".join(platform.libc_ver()).strip() or "no glibc", TESTED[0]
        if self._fits(version, _GLIBCS[-1]):
            least = _GLIBCS[bisect.bisect(_GLIBCS, False, key=lambda n: self._fits(version, n))]
            raise MisfitError(
                f"the wheels of {self._name} need glibc 2.{least}, and this machine has {have}. "
                f"An image brings its own: use {_USE_AN_IMAGE}"
            )
        raise MisfitError(
            f"{self._name} has no full set of wheels for {platform.machine()} with {have}, on "
            f"Python {' or '.join(dict.fromkeys((*TESTED, HOST)))}. {self._objection(version)}"
        )

    def _fits(self, version: str, glibc: int | None = None) -> bool:
        return self._objection(version, glibc) is None

    def _objection(self, version: str, glibc: int | None = None) -> str | None:
        system = [f"--python-platform={platform.machine()}-manylinux_2_{glibc}"] if glibc else []
        target = (f"--python-version={version}", *system)
        if target not in self._objections:
            self._objections[target] = self._try_install(target)
        return self._objections[target]

    def _try_install(self, target: Sequence[str]) -> str | None:
        sync = [uv_program(), "pip", "sync", "-q", "--dry-run", *ONLY_WHEELS, *self._sources]
        with tempfile.TemporaryDirectory() as folder:
            self._lock.write_files(Path(folder))
            command = [*sync, *target, "--python", sys.executable, "--target=empty", LOCK_FILE]
            purpose = f"finding the wheels of {self._name}"
            try:
                run_command(purpose, command, variables=self._variables, folder=Path(folder))
            except SetupError as error:
                if "No solution found" not in str(error):
                    raise
                return str(error).partition("\n")[2]
        return None

    def _find(self, version: str) -> Iterator[Path]:
        find = [uv_program(), "python", "find", "--system", "--no-project", f"cpython{version}"]
        for variables in (self._variables, self._with_own_store()):
            done = subprocess.run(find, capture_output=True, text=True, check=False, env=variables)
            if done.returncode == 0:
                yield Path(done.stdout.strip())

    def _fetch(self, version: str) -> Path:
        # Unlike `uv python install`, this obeys a user who has forbidden uv to download Pythons.
        with tempfile.TemporaryDirectory() as folder:
            create = ["venv", "-q", "--no-project", "--managed-python", f"--python={version}"]
            run_command("uv", [uv_program(), *create, folder], variables=self._with_own_store())
            return Path(folder, "bin/python").resolve()

    def _with_own_store(self) -> dict[str, str]:
        """Give the variables with which uv keeps its Pythons in our cache.

        A cluster's nodes share the cache, and perhaps not uv's own folder.
        """
        return self._variables | {"UV_PYTHON_INSTALL_DIR": str(paths.cache_root() / "pythons")}


def has_headers(python: Path) -> bool:
    """Tell whether a Python has its C headers.

    Triton builds its launcher against them, and distributions package them apart.
    """
    ask = [str(python), "-I", "-c", "import sysconfig; print(sysconfig.get_path('include'))"]
    folder = subprocess.run(ask, capture_output=True, text=True, check=False).stdout.strip()
    return Path(folder, "Python.h").is_file()
