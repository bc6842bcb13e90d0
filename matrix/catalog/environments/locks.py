"""Hash locks: making them, and comparing them with what is installed."""

import hashlib
import io
import os
import shlex
import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from narrowbench.harness.records.results import Difference
from narrowbench.matrix.base.errors import SetupError, UsageError
from narrowbench.matrix.base.package_index import package_index
from narrowbench.matrix.base.processes import run_command
from narrowbench.matrix.base.user_files import MOST_BYTES
from narrowbench.matrix.base.uv_program import uv_program
from narrowbench.matrix.catalog.environments.lock_syntax import ParsedLock, build_line, parse_lock
from narrowbench.matrix.catalog.environments.vendor_files import SourceBuild
from narrowbench.matrix.catalog.environments.vendors import Environment
from narrowbench.reports.results.files import any_form, forms, open_bytes
from narrowbench.reports.results.writing import write_files

REQUEST_FILE = "requirements.in"
LOCK_FILE = "requirements.txt"
# The part of a lock that is built from source, after the wheels are installed.
SOURCE_LOCK_FILE = "source.txt"
# A universal lock made for the oldest supported Python also serves the newer ones.
_OLDEST_PYTHON = "3.11"
_LONGEST_LINK = 256


@dataclass(frozen=True)
class Lock:
    text: str
    place: str = field(default="the lock", compare=False)  # For a message.

    @cached_property
    def parsed(self) -> ParsedLock:
        return parse_lock(self.text, self.place)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @property
    def entries(self) -> list[str]:
        """Give the text of each pin, with its hashes."""
        return [pin.text for pin in (*self.parsed.wheels, *self.parsed.sources)]

    @property
    def source_build(self) -> SourceBuild | None:
        if (variables := self.parsed.variables) is None:
            return None
        return SourceBuild(packages=[pin.name for pin in self.parsed.sources], variables=variables)

    def write_files(self, folder: Path) -> None:
        """Write what was parsed, and nothing else, for the installers and the image recipe."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in _files(self.parsed).items():
            (folder / name).write_text(text, encoding="utf-8")

    def pins(self, markers: dict[str, str]) -> dict[str, str]:
        """Give the version of each package that applies to an interpreter with these markers."""
        # These are imported late, since `list` reads locks and must be quick.
        from packaging.markers import Marker
        from packaging.utils import canonicalize_name

        return {
            canonicalize_name(pin.name): pin.version
            for pin in (*self.parsed.wheels, *self.parsed.sources)
            if pin.marker is None or Marker(pin.marker).evaluate(markers)
        }

    def differences(self, installed: dict[str, str], markers: dict[str, str]) -> list[Difference]:
        locked = self.pins(markers)
        return [
            Difference(package=name, locked=locked.get(name), installed=installed.get(name))
            for name in sorted(locked.keys() | installed.keys())
            if locked.get(name) != installed.get(name)
        ]


def _files(parsed: ParsedLock) -> dict[str, str]:
    files = {LOCK_FILE: "".join(pin.text for pin in parsed.wheels)}
    if parsed.variables is not None:
        sources = (pin.text for pin in parsed.sources)
        files[SOURCE_LOCK_FILE] = "".join([build_line(parsed.variables), *sources])
    return files


def read_lock(env: Environment) -> Lock:
    request, lock = env.folder / REQUEST_FILE, env.folder / LOCK_FILE
    # A release's lock was not made from the matrix, and so cannot fall behind it.
    is_pin = env.modelled_on is None
    needed = [
        *[request] * is_pin,
        lock,
        *([env.folder / SOURCE_LOCK_FILE] if env.source_build else []),
    ]
    option = f" --matrix {shlex.quote(str(env.matrix_file))}" if env.matrix_file else ""
    fix = f"run `narrowbench lock {env.name.partition('+')[0]}{option}`"
    if not all(file.is_file() for file in needed):
        raise UsageError(f"{env.name} has no lock: {fix}")
    if is_pin and request.read_text(encoding="utf-8-sig") != _request(env):
        raise UsageError(f"the matrix has changed since {env.name} was locked: {fix}")
    return Lock(_locked_text(env), f"the lock of {env.name}")


def write_lock(env: Environment, *, upgrade: bool) -> Lock:
    """Resolve the environment, keeping its present pins where they still fit."""
    from packaging.utils import canonicalize_name

    built = env.source_build.packages if env.source_build else []
    with tempfile.TemporaryDirectory() as scratch:
        request, lock = Path(scratch, REQUEST_FILE), Path(scratch, LOCK_FILE)
        request.write_text(_request(env), encoding="utf-8")
        lock.write_text("" if upgrade else _locked_text(env), encoding="utf-8")
        options = "--generate-hashes --universal --no-header --no-annotate --only-binary :all:"
        arguments = [*options.split(), "--python-version", _OLDEST_PYTHON, "-o", str(lock)]
        arguments += [f"--no-binary={package}" for package in built]
        if env.without:
            (excluded := Path(scratch, "excluded")).write_text("\n".join(env.without), "utf-8")
            arguments.append(f"--excludes={excluded}")
        compile_command = [uv_program(), "pip", "compile", "-q", *arguments, str(request)]
        variables = os.environ | package_index().variables()
        run_command(f"locking {env.name}", compile_command, variables=variables)
        resolved = lock.read_text(encoding="utf-8")
    if "://" in resolved:
        raise SetupError(f"the lock of {env.name} would name a URL; pin versions instead")

    parsed = ParsedLock(variables=env.source_build.variables if env.source_build else None)
    for pin in parse_lock(resolved, f"the new lock of {env.name}").wheels:
        is_built = pin.name in [canonicalize_name(name) for name in built]
        (parsed.sources if is_built else parsed.wheels).append(pin)
    files = _files(parsed) | {REQUEST_FILE: _request(env)}
    write_files(env.folder, {name: text.encode() for name, text in files.items()})
    if not env.source_build:
        (env.folder / SOURCE_LOCK_FILE).unlink(missing_ok=True)
    return read_lock(env)


def stored_lock(stored: Path, name: str, digest: str) -> Lock:
    """Read the lock of a results folder, which may be anyone's."""
    if not (stored := any_form(stored)).is_file():
        links = filter(Path.is_symlink, map(stored.with_name, forms(stored.name)))
        if link := next(links, None):
            raise UsageError(f"{link} is a broken link; copy the results again, with cp -rL")
        raise UsageError(f"{stored} is missing, so {name} cannot be rebuilt")
    with open_bytes(_behind_plain_link(stored)) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", "replace").read(MOST_BYTES)
    lock = Lock(text, str(stored))
    if lock.digest != digest:
        raise UsageError(f"{stored} is not the lock that the run used: its digest differs")
    _require_markers(lock)
    return lock


def _require_markers(lock: Lock) -> None:
    from packaging.markers import InvalidMarker, Marker

    for pin in (*lock.parsed.wheels, *lock.parsed.sources):
        try:
            Marker(pin.marker or "os_name == ''")
        except (InvalidMarker, RecursionError) as error:
            raise UsageError(f"{lock.place}: the marker of {pin.name} cannot be read") from error


def _behind_plain_link(file: Path) -> Path:
    """Follow a link that git, where it makes none, has stored as a file with the target's name."""
    if file.stat().st_size < _LONGEST_LINK and (text := file.read_bytes()).startswith(b"../"):
        if not os.path.isfile(target := file.parent / os.fsdecode(text)):  # noqa: PTH113
            raise UsageError(f"{file} stands for a link, whose target was not copied with it")
        return target
    return file


def _locked_text(env: Environment) -> str:
    files = (env.folder / name for name in (LOCK_FILE, SOURCE_LOCK_FILE))
    return "".join(file.read_text(encoding="utf-8-sig") for file in files if file.is_file())


def _request(env: Environment) -> str:
    lines = ["# Written from matrix/matrix.toml by `narrowbench lock`.", *env.requires]
    if env.without:
        lines.append(f"# Without: {' '.join(env.without)}")
    if env.source_build:
        lines.append(f"# From source: {' '.join(env.source_build.packages)}")
    return "\n".join([*lines, build_line(env.source_build.variables) if env.source_build else ""])
