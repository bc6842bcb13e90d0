"""Run the command in a child of a server that has imported the host already.

Importing takes most of a small run's time. Each command still gets a process of its own.
"""

import gc
import multiprocessing
import os
import pkgutil
import runpy
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_LIBRARIES = ["pytest", "tabulate", "matplotlib.backends.backend_svg", "mpl_toolkits.mplot3d"]
_NOWHERE = os.devnull, os.devnull
# An interpreter reads these only as it starts.
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "HF_", "MPL", "TZ")


def _read_at_start(variables):
    return {name: value for name, value in variables.items() if name.startswith(_READ_AT_START)}


_STARTED_WITH = _read_at_start(os.environ)


def can_fork(env=None, cwd=None, **others):
    return not others and _read_at_start(os.environ if env is None else env) == _STARTED_WITH


@cache
def _server():
    host = [
        module.name
        for part in ("matrix", "reports")
        for module in pkgutil.walk_packages([str(_ROOT / part)], f"narrowbench.{part}.")
    ]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *host, *_LIBRARIES])
    return context


class Forked:
    """`python PACKAGE ARGUMENTS...`, with as much of Popen as the tests use.

    The outputs go to the named files. `prepare` is called in the child first.
    """

    def __init__(self, package, arguments, *, outputs=_NOWHERE, env=None, cwd=None, prepare=None):
        variables = {name: os.fspath(v) for name, v in (os.environ if env is None else env).items()}
        command = package, [*map(str, arguments)], variables, cwd or Path.cwd(), outputs, prepare
        self._child = _server().Process(target=_become_command, args=command, daemon=True)
        self._child.start()
        self.pid = self._child.pid

    def poll(self):
        return self._child.exitcode

    def wait(self, timeout=None):
        self._child.join(timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self._child.kill()


def run_forked(package, arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        status = Forked(package, arguments, outputs=outputs, **options).wait()
        return subprocess.CompletedProcess(arguments, status, *map(Path.read_text, outputs))


def _become_command(package, arguments, variables, cwd, outputs, prepare):
    gc.freeze()  # Or its first collection would copy every page of the server's.
    gc.set_threshold(50_000)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Shells may ignore it.
    for descriptor, file in enumerate(outputs, start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    if package.parent != _ROOT:
        for name in [name for name in sys.modules if name.split(".")[0] == "narrowbench"]:
            del sys.modules[name]
    if prepare:
        prepare()
    sys.argv = [str(package), *arguments]
    runpy.run_path(str(package / "__main__.py"), run_name="__main__")
