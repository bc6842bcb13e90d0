"""Let compiled extensions load where there is no GPU driver."""

import ctypes
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_SONAME = "libcuda.so.1"
_HEADERS = ("nvidia/*/include/cuda.h", "triton/backends/nvidia/include/cuda.h")
_CUDA_ERROR_STUB_LIBRARY = 34


def ensure_driver() -> None:
    """Load the CUDA driver, or else build a stub of it.

    A driver whose every function fails is enough for the loader.
    """
    try:
        ctypes.CDLL(_SONAME)
    except OSError:
        headers = (file for entry in sys.path for h in _HEADERS for file in Path(entry).glob(h))
        names = {name for file in headers for name in re.findall(r"\bcu[A-Z]\w+", file.read_text())}
        source = "".join(
            f"int {name}() {{ return {_CUDA_ERROR_STUB_LIBRARY}; }}\n" for name in names
        )
        with tempfile.TemporaryDirectory() as folder:
            stub = f"{folder}/{_SONAME}"
            compiler = ["gcc", "-xc", "-shared", "-fPIC", f"-Wl,-soname,{_SONAME}", "-o", stub, "-"]
            subprocess.run(compiler, input=source, text=True, check=True)
            ctypes.CDLL(stub)
