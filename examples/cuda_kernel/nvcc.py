"""Compile a folder's CUDA sources into a shared library, once for each content."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

_SOURCES = (".cu", ".cuh", ".h", ".hpp", ".inl")


def build(folder: Path, architecture: str) -> Path:
    """narrowbench puts the environment's nvcc on the PATH, and names a cache that lasts."""
    if shutil.which("nvcc") is None:
        raise RuntimeError("this environment has no nvcc; take one that has, such as vllm")
    files = sorted(file for file in folder.rglob("*") if file.suffix in _SOURCES)
    names = [str(file.relative_to(folder)) for file in files]
    # -arch=sm_90a would add PTX for plain sm_90, which has no wgmma.
    command = ["nvcc", f"-gencode=arch=compute_{architecture},code=sm_{architecture}"]
    command += ["-O3", "-std=c++17", "-lineinfo", "-shared", "-Xcompiler=-fPIC", "-I."]
    command += [name for name in names if name.endswith(".cu")]

    version = subprocess.check_output(["nvcc", "--version"])
    key = repr([version, command, names, [file.read_bytes() for file in files]])
    cache = Path(os.environ["TORCH_EXTENSIONS_DIR"])
    library = cache / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # It appears whole or not at all, since several processes may build at once.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            command += ["-o", str(draft := Path(scratch, library.name))]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(f"nvcc failed: {done.stderr}{done.stdout}")
            draft.replace(library)
    return library
