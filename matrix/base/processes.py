"""Run the tools that lock, build and install."""

import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from narrowbench.matrix.base.errors import SetupError

Echo = Callable[[str], None]
_LINES_KEPT = 12


def run_command(
    purpose: str,
    command: Sequence[str | Path],
    echo: Echo = lambda line: None,
    variables: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> str:
    """Give the end of the command's output, or raise an error that quotes it."""
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=variables,
            cwd=folder,
            errors="replace",
        )
    except OSError as error:
        raise SetupError(f"{purpose} failed: {error}") from error
    tail: deque[str] = deque(maxlen=_LINES_KEPT)
    with process:
        try:
            for line in filter(str.strip, process.stdout or ()):
                tail.append(line.rstrip())
                echo(tail[-1])
        except BaseException:
            process.kill()
            raise
    output = "\n".join(tail)
    if process.returncode:
        raise SetupError(f"{purpose} failed with exit status {process.returncode}:\n{output}")
    return output
