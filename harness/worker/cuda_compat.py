"""Let NVIDIA's forward-compatibility libraries stand in for a driver that is too old."""

import os
import subprocess
import sys
from pathlib import Path

from narrowbench.harness.records.downloads import CUDA_COMPAT

_SEARCH_PATH = "LD_LIBRARY_PATH"
_TRIAL = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"


def enable() -> None:
    """Start this process again with the host's libraries first, if CUDA starts with them.

    The loader reads its search path only when a process starts. NVIDIA allows these libraries
    only on some GPUs and drivers, and asking them is the one sure test.
    """
    folder = os.environ.get(CUDA_COMPAT)
    if not folder or version_in_use():
        return
    search = os.pathsep.join(filter(None, [folder, os.environ.get(_SEARCH_PATH)]))
    variables = os.environ | {_SEARCH_PATH: search}
    if subprocess.run([sys.executable, "-c", _TRIAL], env=variables, check=False).returncode == 0:
        os.execve(sys.executable, sys.orig_argv, variables)
    print("CUDA does not start with the forward-compatibility libraries, so the driver's are used")
    del os.environ[CUDA_COMPAT]


def version_in_use() -> str | None:
    folder = os.environ.get(CUDA_COMPAT)
    # They need not be first any more: OpenCV puts its own folder before them as vLLM imports it.
    searched = os.environ.get(_SEARCH_PATH, "").split(os.pathsep)
    return Path(folder).name if folder and folder in searched else None
