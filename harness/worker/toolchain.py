"""Point the vendors' JIT compilers at a CUDA toolkit and a cache, before any is imported."""

import ctypes
import getpass
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

_CACHE_FOLDERS = {
    "B12X_COMPILE_CACHE_DIR": "b12x",
    "CUDA_CACHE_PATH": "driver",
    "CUTE_DSL_CACHE_DIR": "cute",
    "DG_JIT_CACHE_DIR": "deepgemm",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash-attention",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "HUMMING_CACHE_DIR": "humming",
    "SGLANG_CACHE_DIR": "sglang",
    "SGLANG_DG_CACHE_DIR": "deepgemm",  # SGLang overwrites DG_JIT_CACHE_DIR with this.
    "SGLANG_JIT_CACHE_DIR": "sglang/jit",
    "TORCH_EXTENSIONS_DIR": "extensions",  # docs/kernels.md offers it for users' own builds.
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "TRTLLM_DG_CACHE_DIR": "trtllm",
    "TVM_FFI_CACHE_DIR": "tvm-ffi",
    "VLLM_CACHE_ROOT": "vllm",
}
_SETTINGS = {
    "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",  # Or each process compiles it again.
    "FLASHINFER_NO_DOWNLOAD": "1",
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",  # Or each new weight compiles for every M.
}


def configure(jit_cache: Path) -> None:
    os.environ.update({name: str(jit_cache / folder) for name, folder in _CACHE_FOLDERS.items()})
    os.environ.update(_SETTINGS)
    _provide_home(jit_cache / "home")
    _provide_user_name()
    # Poisoning relies on the default allocator.
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        os.environ.pop(name, None)
    # Nix's shell has its own ninja. The wheel's would get a libstdc++ too new for the host's glibc.
    if not ("IN_NIX_SHELL" in os.environ and shutil.which("ninja")):
        _prepend_to_path(Path(sysconfig.get_path("scripts")))
    if "CUDA_HOME" not in os.environ and (wheels := _wheel_toolkit()):
        os.environ["CUDA_HOME"] = str(link_toolkit(wheels, jit_cache / "cuda", _driver_library()))
        # nvcc looks for its runtime beside its real self, where the wheels have no lib64.
        known = filter(None, [os.environ.get("LIBRARY_PATH"), f"{os.environ['CUDA_HOME']}/lib64"])
        os.environ["LIBRARY_PATH"] = os.pathsep.join(known)
    if home := os.environ.get("CUDA_HOME"):
        _prepend_to_path(Path(home) / "bin")


def nvcc_version() -> str | None:
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        return None
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    version = re.search(r"\bV(\d[\d.]*)", banner.stdout)
    return version[1] if version else None


def link_toolkit(wheels: Path, home: Path, driver: Path | None) -> Path:
    """Give NVIDIA's wheels the layout of a toolkit, with the unversioned names a linker needs."""
    links = {home / name: wheels / name for name in ("bin", "include", "nvvm")}
    for library in sorted((wheels / "lib").iterdir()):
        links[home / "lib64" / library.name] = library
        links[home / "lib64" / re.sub(r"\.so\.[\d.]+$", ".so", library.name)] = library
    if driver:
        links[home / "lib64/stubs/libcuda.so"] = driver
    (home / "lib64/stubs").mkdir(parents=True, exist_ok=True)
    for link, target in links.items():
        # Replaced in one step, since another run may share the cache.
        fresh = link.with_name(f".{os.urandom(8).hex()}")
        fresh.symlink_to(target)
        fresh.replace(link)
    return home


def _provide_home(fallback: Path) -> None:
    """Use `fallback` as the home, unless the real one can be written to.

    Libraries keep more in the home than their variables can move, and fail without one.
    """
    if not os.access(os.path.expanduser("~"), os.W_OK):  # noqa: PTH111  # Path.home() may raise.
        fallback.mkdir(parents=True, exist_ok=True)
        # A child process must still find what `pip install --user` installed.
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(fallback))


def _provide_user_name() -> None:
    """Set a user name if there is none.

    torch's compiler asks for one, which a UID with no passwd entry lacks.
    """
    try:
        getpass.getuser()
    except (KeyError, OSError):
        os.environ["USER"] = "narrowbench"


def _prepend_to_path(folder: Path) -> None:
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


def _wheel_toolkit() -> Path | None:
    compilers = (nvcc for entry in sys.path for nvcc in Path(entry).glob("nvidia/cu*/bin/nvcc"))
    return next((nvcc.absolute().parents[1] for nvcc in compilers), None)


def _driver_library() -> Path | None:
    """Ask the dynamic loader: container runtimes mount the driver in various places."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    mapped = re.search(r"/.*/libcuda\.so[\d.]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return Path(mapped[0]) if mapped else None
