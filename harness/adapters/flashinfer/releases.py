"""FlashInfer from 0.6.12 on."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from narrowbench.harness.adapters import dotted, version_of
from narrowbench.harness.records.cells import UnsupportedError
from narrowbench.harness.records.downloads import CUBINS
from narrowbench.harness.records.reasons import Reason

# Where 0.6 links the headers of its TensorRT-LLM kernels, inside the folder of the cubins.
_LINKED_HEADERS = "flashinfer"


def require_backend(function: Callable[..., Any], backend: str) -> None:
    """Refuse a GPU that this release does not list among those that the backend has code for."""
    major, minor = gpu = torch.cuda.get_device_capability()
    if not vars(function)["is_backend_supported"](backend, 10 * major + minor):
        raise UnsupportedError(
            f"{version_of('flashinfer')} has no {backend} backend for compute capability "
            f"{dotted(gpu)}"
        )


def has_cubins() -> bool:
    """Say whether the TensorRT-LLM kernels are installed, or were fetched for this GPU."""
    return CUBINS in os.environ or find_spec("flashinfer_cubin") is not None


def autotune(run: Callable[[], Any], tokens: int) -> None:
    """Choose a layer's tactics by timing them, as both servers do when they start."""
    import flashinfer

    with flashinfer.autotune(tuning_buckets=(tokens,)):
        run()


@functools.cache
def provide_cubins() -> None:
    """Point FlashInfer at a writable view of the cubins, since their folder may be read-only.

    Call this before any TensorRT-LLM kernel.
    """
    if not has_cubins():
        raise UnsupportedError(Reason("no-cubins"))
    from flashinfer.jit import env

    env.FLASHINFER_CUBIN_DIR = writable_view(env.FLASHINFER_CUBIN_DIR, env.FLASHINFER_CACHE_DIR)


def writable_view(cubins: Path, cache: Path) -> Path:
    """Make a folder of links to the cubins. Installs with the same packages share a cache."""
    view = cache / f"cubins-{hashlib.sha256(bytes(cubins)).hexdigest()[:12]}"
    view.mkdir(parents=True, exist_ok=True)
    for entry in cubins.iterdir():
        if entry.name != _LINKED_HEADERS:
            with contextlib.suppress(FileExistsError):
                (view / entry.name).symlink_to(entry)
    return view
