"""A worker that is a child process, or that one stands for."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.runners import Ending, Launch


class ChildWorker:
    def __init__(
        self, command: Sequence[str | Path], launch: Launch, variables: dict[str, str]
    ) -> None:
        with launch.log.open("ab") as log:
            try:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=variables,
                    start_new_session=True,
                )
            except OSError as error:
                raise SetupError(f"starting {command[0]} failed: {error}") from error

    def wait(self, seconds: float) -> Ending | None:
        try:
            return Ending(self._process.wait(seconds))
        except subprocess.TimeoutExpired:
            return None

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
