"""torch from 2.9 on."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from narrowbench.harness.adapters import version_of
from narrowbench.harness.records.cells import UnsupportedError


def require_scaled_mm() -> None:
    if not hasattr(functional, "scaled_mm"):
        raise UnsupportedError(f"{version_of('torch')} has no GEMM with two levels of scales")


def scaled_mm_with_alpha() -> Callable[..., Tensor] | None:
    """Give the block-scaled GEMM that hands cuBLAS an alpha. 2.16 has it, and 2.14 has none."""
    return getattr(functional, "scaled_addmm_", None)
