"""FlashInfer from 0.6.12 on."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from narrowbench.harness.adapters import dotted, version_of
from narrowbench.harness.records.cells import UnsupportedError

# Where 0.6 links the headers of its TensorRT-LLM kernels, inside the folder of the cubins.
_LINKED_HEADERS = "flashinfer"


def require_backend(function: Callable[..., Any], backend: str) -> None:
    """Each release lists the GPUs that each backend has code for."""
    major, minor = gpu = torch.cuda.get_device_capability()
    if not vars(function)["is_backend_supported"](backend, 10 * major + minor):
        raise UnsupportedError(
            f"{version_of('flashinfer')} has no {backend} backend for compute capability "
            f"{dotted(gpu)}"
        )


@functools.cache
def provide_cubins() -> None:
    """Call this before any TensorRT-LLM kernel. The installed package may be read-only."""
    if find_spec("flashinfer_cubin") is None:
        raise UnsupportedError(f"{version_of('flashinfer')} lacks its flashinfer-cubin package")
    from flashinfer.jit import env

    env.FLASHINFER_CUBIN_DIR = writable_view(env.FLASHINFER_CUBIN_DIR, env.FLASHINFER_CACHE_DIR)


def writable_view(cubins: Path, cache: Path) -> Path:
    """A folder of links to the cubins. Installs with the same packages share a cache."""
    view = cache / f"cubins-{hashlib.sha256(bytes(cubins)).hexdigest()[:12]}"
    view.mkdir(parents=True, exist_ok=True)
    for entry in cubins.iterdir():
        if entry.name != _LINKED_HEADERS:
            with contextlib.suppress(FileExistsError):
                (view / entry.name).symlink_to(entry)
    return view
