"""DeepGEMM, of which vLLM and SGLang each ship their own."""

from pathlib import Path
from types import ModuleType

import torch

from narrowbench.harness.adapters import dotted, version_of
from narrowbench.harness.records.cells import UnsupportedError


def require_kernel(module: ModuleType) -> None:
    """Refuse a GPU that this DeepGEMM has no kernel for.

    It compiles a header for each family of GPUs. Only later builds have the one for 12.x.
    """
    gpu = torch.cuda.get_device_capability()
    headers = Path(module.__path__[0], "include/deep_gemm/impls")
    if headers.is_dir() and not any(headers.glob(f"sm{gpu[0]}0_fp8*_gemm_*")):
        raise UnsupportedError(
            f"{version_of(module.__name__)} has no kernel for compute capability {dotted(gpu)}"
        )
