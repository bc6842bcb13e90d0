"""Hash locks: making them, and comparing them with what is installed."""

import hashlib
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from harness.records.results import Difference
from matrix.commands import run_command
from matrix.config import Environment
from matrix.errors import SetupError, UsageError

REQUEST_FILE = "requirements.in"
LOCK_FILE = "requirements.txt"
# A universal lock made for the oldest supported Python also serves the newer ones.
_OLDEST_PYTHON = "3.11"


@dataclass(frozen=True)
class Lock:
    text: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    def pins(self, markers: dict[str, str]) -> dict[str, str]:
        """The version of each package that applies to an interpreter with these markers."""
        lines = re.findall(r"^[A-Za-z0-9][^\\\n]*", self.text, flags=re.MULTILINE)
        return {
            canonicalize_name(pin.name): next(iter(pin.specifier)).version
            for pin in map(Requirement, lines)
            if pin.marker is None or pin.marker.evaluate(markers)
        }

    def differences(self, installed: dict[str, str], markers: dict[str, str]) -> list[Difference]:
        locked = self.pins(markers)
        return [
            Difference(package=name, locked=locked.get(name), installed=installed.get(name))
            for name in sorted(locked.keys() | installed.keys())
            if locked.get(name) != installed.get(name)
        ]


def read_lock(env: Environment) -> Lock:
    request, lock = env.folder / REQUEST_FILE, env.folder / LOCK_FILE
    if not (request.is_file() and lock.is_file()):
        raise UsageError(f"{env.name} has no lock: run `narrowbench lock {env.name}`")
    if request.read_text(encoding="utf-8") != _request(env):
        raise UsageError(
            f"the matrix has changed since {env.name} was locked: run `narrowbench lock {env.name}`"
        )
    return Lock(lock.read_text(encoding="utf-8"))


def write_lock(env: Environment, *, upgrade: bool) -> Lock:
    """Resolve the environment, keeping its present pins where they still fit."""
    with tempfile.TemporaryDirectory() as scratch:
        request, lock = Path(scratch, REQUEST_FILE), Path(scratch, LOCK_FILE)
        request.write_text(_request(env), encoding="utf-8")
        if (env.folder / LOCK_FILE).is_file() and not upgrade:
            shutil.copyfile(env.folder / LOCK_FILE, lock)
        options = "--generate-hashes --universal --no-header --no-annotate --only-binary :all:"
        arguments = [*options.split(), "--python-version", _OLDEST_PYTHON, "-o", str(lock)]
        compile_command = [find_uv_bin(), "pip", "compile", "-q", *arguments, str(request)]
        run_command(f"locking {env.name}", compile_command)
        if "://" in lock.read_text(encoding="utf-8"):
            raise SetupError(f"the lock of {env.name} would name a URL; pin versions instead")
        env.folder.mkdir(parents=True, exist_ok=True)
        for file in (lock, request):
            shutil.copyfile(file, env.folder / file.name)
    return read_lock(env)


def _request(env: Environment) -> str:
    header = "# Written from matrix/matrix.toml by `narrowbench lock`."
    return "\n".join([header, *env.requires, ""])
