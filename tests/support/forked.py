"""Run the command in a child of a server that has imported the host already.

Importing takes most of a small run's time. Each command still gets a process of its own.
"""

import multiprocessing
import os
import pkgutil
import runpy
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_LIBRARIES = ["pytest", "tabulate", "matplotlib.backends.backend_svg", "mpl_toolkits.mplot3d"]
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


def run_forked(package, arguments, env=None, cwd=None):
    """As `subprocess.run` of `python PACKAGE ARGUMENTS...`, with the output captured."""
    variables = {name: os.fspath(v) for name, v in (os.environ if env is None else env).items()}
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        child = _server().Process(
            target=_become_command, args=(package, arguments, variables, cwd or Path.cwd(), outputs)
        )
        child.start()
        child.join()
        texts = (file.read_text() for file in outputs)
        return subprocess.CompletedProcess(arguments, child.exitcode, *texts)


def _become_command(package, arguments, variables, cwd, outputs):
    for descriptor, file in enumerate(outputs, start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    if package.parent != _ROOT:
        for name in [name for name in sys.modules if name.split(".")[0] == "narrowbench"]:
            del sys.modules[name]
    sys.argv = [str(package), *arguments]
    runpy.run_path(str(package / "__main__.py"), run_name="__main__")
