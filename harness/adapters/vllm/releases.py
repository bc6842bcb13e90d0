"""vLLM from 0.26 on."""

import importlib
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch

from narrowbench.harness.adapters import dotted, version_of
from narrowbench.harness.adapters.common.device_code import require_code
from narrowbench.harness.records.cells import UnsupportedError


def kernel_files() -> list[Path]:
    """Find the libraries that hold the operators of `torch.ops._C`.

    Those have been moving from `_C` to `_C_stable_libtorch`.
    """
    return sorted(Path(importlib.import_module("vllm").__path__[0]).glob("_C*.so"))


def b12x_gemms() -> ModuleType:
    """Load the b12x GEMMs. They are for desktop Blackwell, and come with FlashInfer from 0.7.2."""
    if find_spec("vllm.utils.b12x") is None:
        raise UnsupportedError(f"{version_of('vllm')} has no b12x backend")
    gemms: ModuleType | None = importlib.import_module("vllm.utils.b12x").get_b12x_blockscaled()
    if gemms is None or not gemms.is_supported():
        raise UnsupportedError(f"{version_of('vllm')} finds no b12x package for this GPU")
    return gemms


def require_kernels(*, specific: bool = False) -> None:
    require_code(version_of("vllm"), kernel_files(), specific=specific)


def require_built(supports: Callable[[int], bool]) -> None:
    """Refuse a GPU that this build has no code for, or that `supports` rejects.

    vLLM's own answer may go by the CUDA version, and not by what was compiled.
    """
    require_kernels(specific=True)
    major, minor = capability = torch.cuda.get_device_capability()
    if not supports(10 * major + minor):
        raise UnsupportedError(
            f"this build has no kernel for compute capability {dotted(capability)}"
        )
