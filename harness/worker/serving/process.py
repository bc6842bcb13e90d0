"""A server's process. It is in its worker's process group, and so ends when the worker does."""

import asyncio
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from narrowbench.harness.worker.serving import compile_time

# Files in the server's working folder, which `inside` shares.
LAUNCH, HOLDER, QUESTION, ANSWER = "launch.json", "holder", "question", "answer.json"
ASKING = signal.SIGUSR2
_MAIN = "narrowbench.harness.worker.serving.inside"
_CAUSE = re.compile(r"\b\w*(Error|Exception): .*|\berror: .*")
_POLL_S, _DYING_S = 0.01, 5.0


def free_port(address: str) -> int:
    with socket.socket() as trial:
        trial.bind((address, 0))
        port: int = trial.getsockname()[1]
    return port


def new_key() -> str:
    return secrets.token_hex(16)


class ServerProcess:
    def __init__(self, command: list[str], variables: dict[str, str], folder: Path) -> None:
        """Start it. `command` is a vendor's name, and the arguments of its program."""
        self._folder, self._output, self.started = folder, list[str](), time.monotonic()
        (folder / LAUNCH).touch(0o600)
        (folder / LAUNCH).write_text(json.dumps(command))
        stage = str(Path(__file__).absolute().parents[4])
        search = os.pathsep.join(filter(None, [stage, os.environ.get("PYTHONPATH")]))
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", _MAIN],
            cwd=folder,
            env=os.environ | variables | {"PYTHONPATH": search},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        self._reader = threading.Thread(target=self._copy_output, daemon=True)
        self._reader.start()

    def _copy_output(self) -> None:
        for line in self._process.stdout or ():
            if '" 200 OK' not in line:  # One for each request.
                self._output.append(line)
                print(line, end="", flush=True)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def require_running(self) -> None:
        if not self.is_running:
            raise ChildProcessError(f"it ended with status {self._process.returncode}")

    def first_error(self) -> str | None:
        """Give the first error that it printed. Its other processes then only repeat that one."""
        self._reader.join(_DYING_S)
        text = "".join(self._output)
        is_broken = "Traceback" in text or not self.is_running
        cause = _CAUSE.search(text, max(0, text.find("Traceback")))
        return cause[0].strip() if cause and is_broken else None

    @property
    def _holder(self) -> int:
        """Give the process that holds the GPU."""
        return int((self._folder / HOLDER).read_text())

    def compile_s(self) -> float:
        return compile_time.compile_s(self._folder, self._holder)

    async def ask(self, question: str) -> Any:
        """Ask the process that holds the GPU."""
        answer = self._folder / ANSWER
        answer.unlink(missing_ok=True)
        (self._folder / QUESTION).write_text(question)
        os.kill(self._holder, ASKING)
        while not answer.exists():
            self.require_running()
            await asyncio.sleep(_POLL_S)
        return json.loads(answer.read_text())
