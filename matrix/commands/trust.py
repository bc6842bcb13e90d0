"""What repeating someone else's results would install and run."""

import contextlib
import hashlib
import re
import sys
import textwrap
from pathlib import Path

from narrowbench.harness.records.results import Run
from narrowbench.harness.records.text import counted
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import read_bytes
from narrowbench.matrix.catalog.environments.locks import Lock, read_lock
from narrowbench.matrix.catalog.environments.vendors import Matrix
from narrowbench.matrix.catalog.user_kernels.discovery import Files
from narrowbench.matrix.catalog.user_kernels.folders import is_stored_member
from narrowbench.matrix.execution.store import USER_FOLDER


def stored_files(run: Run, folder: Path) -> Files:
    files = {}
    for name, digest in run.user_files.items():
        is_file = re.fullmatch(r"[A-Za-z0-9]\w*\.(py|routing\.json)|matrix\.toml", name, re.ASCII)
        if not (is_file or is_stored_member(name)):
            raise UsageError(f"{name!r} is not the name of a stored file")
        if not (path := folder / USER_FOLDER / name).is_file():  # A pipe would wait for ever.
            raise UsageError(f"{path} is missing, or is not a file")
        data = read_bytes(path)
        # Git on Windows may have changed the line ends.
        forms = (data, data.replace(b"\r\n", b"\n"), re.sub(rb"\r?\n", b"\r\n", data))
        found = [form for form in forms if hashlib.sha256(form).hexdigest() == digest]
        if not found:
            raise UsageError(f"{path} is not the file that the run used: its digest differs")
        files[name] = found[0]
    return files


def announce(matrix: Matrix, locks: dict[str, Lock], code: list[Path]) -> bool:
    """Say what would be installed and run. Tell whether any package is in no built-in lock."""
    ours: list[Lock] = []
    for env in matrix.environments():
        with contextlib.suppress(UsageError):  # A pin that is not locked yet vouches for nothing.
            ours.append(read_lock(env))
    wheels = {pin.text for own in ours for pin in own.parsed.wheels}
    builds = [(own.parsed.sources, own.parsed.variables) for own in ours]
    is_foreign = False
    for name, lock in locks.items():
        pins = [pin for pin in lock.parsed.wheels if pin.text not in wheels]
        # A build runs the package's own scripts, under these variables.
        if (lock.parsed.sources, lock.parsed.variables) not in builds:
            pins += lock.parsed.sources
        unknown = [f"{pin.name}=={pin.version}" for pin in pins]
        # Some pins are for other platforms, and this one is not known yet.
        line = f"{name} installs up to {counted(len(lock.entries), 'package')} from your index. "
        if unknown:
            line += f"No built-in lock has these, in this form: {', '.join(unknown)}."
        else:
            line += "All are in narrowbench's own locks."
        if build := lock.source_build:
            settings = "".join(f" {key}={value}" for key, value in build.variables.items())
            line += f" It builds {', '.join(build.packages)} from source{settings and ', with'}"
            line += f"{settings}."
        terminal.say(textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False))
        is_foreign |= bool(unknown)
    for file in code:
        terminal.say(f"{file} is stored code, which would run with your rights.")
    return is_foreign


def require_consent(code: list[Path], *, is_foreign: bool) -> None:
    if code:
        raise UsageError(f"read {', '.join(map(str, code))}, then add --trust to run stored code")
    if not is_foreign:
        return
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise UsageError("nothing was installed; add --trust to install and run those packages")
    print("Install these? --trust skips this question. [y/N] ", end="", file=sys.stderr)
    sys.stderr.flush()
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("nothing was installed")
