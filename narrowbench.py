"""The public Python API. `harness`, `matrix` and `reports` are private and free to change."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.adapters.user import kernel
    from harness.formats import quantize
    from harness.kernels.fp8 import cast_fp8
    from harness.kernels.gemm import gemm_nvfp4
    from harness.kernels.mx import cast_mx
    from harness.kernels.nvfp4 import cast_nvfp4
    from harness.kernels.rht import cast_nvfp4_rht
    from matrix import __version__
    from reports.exports import load_frame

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
    "__version__": "matrix",
    "cast_fp8": "harness.kernels.fp8",
    "cast_mx": "harness.kernels.mx",
    "cast_nvfp4": "harness.kernels.nvfp4",
    "cast_nvfp4_rht": "harness.kernels.rht",
    "gemm_nvfp4": "harness.kernels.gemm",
    "kernel": "harness.adapters.user",
    "load_frame": "reports.exports",
    "quantize": "harness.formats",
}
_NEEDS = {"torch": "PyTorch", "triton": "Triton"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'narrowbench' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(_HOMES[name]), name)
    except ModuleNotFoundError as error:
        if error.name not in _NEEDS:
            raise
        raise ModuleNotFoundError(
            f"narrowbench.{name} needs {_NEEDS[error.name]}: pip install {error.name}",
            name=error.name,
        ) from error


if __name__ == "__main__":
    from matrix.cli import app

    app(prog_name="narrowbench")
