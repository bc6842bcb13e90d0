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

# Files in the server's working folder, which `inside` shares.
LAUNCH, HOLDER, QUESTION, ANSWER = "launch.json", "holder", "question", "answer.json"
ASKING = signal.SIGUSR2
_MAIN = "narrowbench.harness.worker.serving.inside"
_CAUSE = re.compile(r"\b\w*(Error|Exception): .*|\berror: .*")
_POLL_S = 0.01


class ServerEndedError(Exception):
    """The server has stopped, and the message is the first cause that it printed."""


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

    def require_running(self, wait_s: float = 0) -> None:
        """Raise if it has ended, or does within this time."""
        try:
            status = self._process.wait(wait_s)
        except subprocess.TimeoutExpired:
            return
        self._reader.join(1)
        # An engine's other processes then report only that the first one has failed.
        text = "".join(self._output)
        cause = _CAUSE.search(text, max(0, text.find("Traceback")))
        raise ServerEndedError(cause[0].strip() if cause else f"it ended with status {status}")

    async def ask(self, question: str) -> Any:
        """Ask the process that holds the GPU."""
        answer = self._folder / ANSWER
        answer.unlink(missing_ok=True)
        (self._folder / QUESTION).write_text(question)
        os.kill(int((self._folder / HOLDER).read_text()), ASKING)
        while not answer.exists():
            self.require_running()
            await asyncio.sleep(_POLL_S)
        return json.loads(answer.read_text())
