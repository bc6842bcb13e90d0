"""The public Python API. The subpackages are private, and free to change."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from narrowbench.harness.adapters.user.kernels import kernel
    from narrowbench.harness.formats import quantize
    from narrowbench.harness.kernels.fp8 import cast_fp8
    from narrowbench.harness.kernels.gemm import gemm_nvfp4
    from narrowbench.harness.kernels.mx import cast_mx
    from narrowbench.harness.kernels.nvfp4 import cast_nvfp4
    from narrowbench.harness.kernels.rht import cast_nvfp4_rht
    from narrowbench.reports.output.exports import load_frame

__version__ = "0.1.0"

__all__ = [
    "__version__",
    "cast_fp8",
    "cast_mx",
    "cast_nvfp4",
    "cast_nvfp4_rht",
    "gemm_nvfp4",
    "kernel",
    "load_frame",
    "quantize",
]

# Loaded on first use, so that importing narrowbench does not need torch. A worker gets this file
# too, and has only `harness`.
_HOMES = {
    "cast_fp8": "harness.kernels.fp8",
    "cast_mx": "harness.kernels.mx",
    "cast_nvfp4": "harness.kernels.nvfp4",
    "cast_nvfp4_rht": "harness.kernels.rht",
    "gemm_nvfp4": "harness.kernels.gemm",
    "kernel": "harness.adapters.user.kernels",
    "load_frame": "reports.output.exports",
    "quantize": "harness.formats",
}
_NEEDS = {"torch": "PyTorch", "triton": "Triton"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'narrowbench' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name not in _NEEDS:
            raise
        raise ModuleNotFoundError(
            f"narrowbench.{name} needs {_NEEDS[error.name]}: pip install {error.name}",
            name=error.name,
        ) from error
