"""The scale layouts that FP8 block kernels ask for."""

from collections.abc import Callable

import torch
from torch import Tensor

from harness.adapters import UnsupportedError
from harness.operations.gemm import Fp8GemmInputs


def column_major(scales: Tensor, row_multiple: int = 1) -> Tensor:
    """Give the same values with strides (1, rows rounded up to `row_multiple`)."""
    rows, columns = scales.shape
    padded = scales.new_zeros(columns, rows + -rows % row_multiple)
    return padded.T[:rows].copy_(scales)


def tma_aligned(scales: Tensor) -> Tensor:
    """Hopper's copy engine needs each column to start on a 16-byte boundary."""
    return column_major(scales, row_multiple=4)


def is_blackwell() -> bool:
    return torch.cuda.get_device_capability()[0] >= 10


def deepgemm_scales(
    inputs: Fp8GemmInputs, transform: Callable[..., Tensor]
) -> tuple[Tensor, Tensor]:
    """Lay the scales out ahead, or DeepGEMM launches a kernel to do so in every call."""
    if not is_blackwell():
        return tma_aligned(inputs.a.scales), inputs.b.scales
    if not inputs.pow2_scales:
        raise UnsupportedError("needs power-of-two scales on Blackwell: add --set scales=pow2")
    (m, n, k), recipe = inputs.shape, (1, 128, 128)
    return (
        transform(inputs.a.scales, m, k, recipe, is_sfa=True),
        transform(inputs.b.scales, n, k, recipe, is_sfa=False),
    )
