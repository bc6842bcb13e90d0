"""Hash locks: making them, and comparing them with what is installed."""

import hashlib
import io
import os
import re
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

from narrowbench.harness.records.results import Difference
from narrowbench.matrix.base.errors import SetupError, UsageError
from narrowbench.matrix.base.index import package_index
from narrowbench.matrix.base.processes import run_command
from narrowbench.matrix.base.user_files import MOST_BYTES
from narrowbench.matrix.base.uv_program import uv_program
from narrowbench.matrix.catalog.vendors import Environment, SourceBuild
from narrowbench.reports.results.files import any_form, forms, open_bytes

REQUEST_FILE = "requirements.in"
LOCK_FILE = "requirements.txt"
# The part of a lock that is built from source, after the wheels are installed.
SOURCE_LOCK_FILE = "source.txt"
# A universal lock made for the oldest supported Python also serves the newer ones.
_OLDEST_PYTHON = "3.11"
_BUILT_WITH = "# Built with: "
_LOCK_LINE = re.compile(
    r"""\w[\w.-]*==[\w.+!]+( ; (?!.*\s-)[\w .'"()<>=!*~-]+)? \\"""
    r"| +--hash=sha256:[0-9a-f]{64}( \\)?"
    rf"|{_BUILT_WITH}([\w.+-]+=[\w.+-]+( |$))*",
    re.ASCII,
)


@dataclass(frozen=True)
class Lock:
    text: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @property
    def entries(self) -> list[str]:
        """Each pin with its hashes."""
        return re.findall(r"^\w.*\n?(?: .*\n?)*", self.text, flags=re.MULTILINE)

    @property
    def source_build(self) -> SourceBuild | None:
        _, comment, sources = self.text.partition(_BUILT_WITH)
        if not comment:
            return None
        settings = (word.split("=") for word in sources.partition("\n")[0].split())
        packages = re.findall(r"^([\w.-]+)==", sources, re.MULTILINE)
        return SourceBuild(packages=packages, variables=dict(settings))

    def write_files(self, folder: Path) -> None:
        """As the installers and the image recipe read it."""
        wheels, comment, sources = self.text.partition(_BUILT_WITH)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / LOCK_FILE).write_text(wheels, encoding="utf-8")
        if comment:
            (folder / SOURCE_LOCK_FILE).write_text(comment + sources, encoding="utf-8")

    def pins(self, markers: dict[str, str]) -> dict[str, str]:
        """The version of each package that applies to an interpreter with these markers."""
        # These are imported late, since `list` reads locks and must be quick.
        from packaging.requirements import Requirement
        from packaging.utils import canonicalize_name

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
    return Lock(_locked_text(env))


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

    files = {LOCK_FILE: "", SOURCE_LOCK_FILE: _build_line(env), REQUEST_FILE: _request(env)}
    for entry in Lock(resolved).entries:
        is_built = entry.partition("==")[0] in [canonicalize_name(name) for name in built]
        files[SOURCE_LOCK_FILE if is_built else LOCK_FILE] += entry
    env.folder.mkdir(parents=True, exist_ok=True)
    (env.folder / SOURCE_LOCK_FILE).unlink(missing_ok=True)
    for name, text in files.items():
        if text:
            (env.folder / name).write_text(text, encoding="utf-8")
    return read_lock(env)


def stored_lock(stored: Path, name: str, digest: str) -> Lock:
    """Read the lock of a results folder, which may be anyone's."""
    if not (stored := any_form(stored)).is_file():
        links = filter(Path.is_symlink, map(stored.with_name, forms(stored.name)))
        if link := next(links, None):
            raise UsageError(f"{link} is a broken link; copy the results again, with cp -rL")
        raise UsageError(f"{stored} is missing, so {name} cannot be rebuilt")
    with open_bytes(stored) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", "replace").read(MOST_BYTES)
    if Lock(text).digest != digest:
        raise UsageError(f"{stored} is not the lock that the run used: its digest differs")
    # Anything else could make an installer fetch from elsewhere, or skip a hash.
    for number, line in enumerate(text.splitlines(), start=1):
        if not _LOCK_LINE.fullmatch(line):
            raise UsageError(f"{stored}, line {number} is neither a pin nor a hash")
    return Lock(text)


def _locked_text(env: Environment) -> str:
    files = (env.folder / name for name in (LOCK_FILE, SOURCE_LOCK_FILE))
    return "".join(file.read_text(encoding="utf-8-sig") for file in files if file.is_file())


def _build_line(env: Environment) -> str:
    """The image recipe reads the build's variables from this comment."""
    if env.source_build is None:
        return ""
    variables = " ".join(f"{name}={value}" for name, value in env.source_build.variables.items())
    return f"{_BUILT_WITH}{variables}\n"


def _request(env: Environment) -> str:
    lines = ["# Written from matrix/matrix.toml by `narrowbench lock`.", *env.requires]
    if env.without:
        lines.append(f"# Without: {' '.join(env.without)}")
    if env.source_build:
        lines.append(f"# From source: {' '.join(env.source_build.packages)}")
    return "\n".join([*lines, _build_line(env)])
