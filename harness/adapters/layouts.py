"""The layouts that kernels ask for, and that they write."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.formats.elements import E2M1, E4M3
from harness.formats.layouts import round_up, swizzle, unswizzle
from harness.formats.nvfp4 import BLOCK_SIZE, Nvfp4Tensor
from harness.judges.casts import Cast
from harness.operations.fp8_gemm import Fp8GemmInputs, Fp8LinearInputs
from harness.operations.nvfp4_gemm import Nvfp4GemmInputs, W4A16Inputs
from harness.records.cells import UnsupportedError


def column_major(scales: Tensor, row_multiple: int = 1) -> Tensor:
    """Give the same values with strides (1, rows rounded up to `row_multiple`)."""
    rows, columns = scales.shape
    padded = scales.new_zeros(columns, round_up(rows, row_multiple))
    return padded.T[:rows].copy_(scales)


def tma_aligned(scales: Tensor) -> Tensor:
    """Hopper's copy engine needs each column to start on a 16-byte boundary."""
    return column_major(scales, row_multiple=4)


def is_blackwell() -> bool:
    return torch.cuda.get_device_capability()[0] >= 10


def require_stochastic_rounding() -> None:
    if torch.cuda.get_device_capability() > (10, 3):
        raise UnsupportedError("needs an instruction for stochastic rounding that this GPU lacks")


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


def swizzled_scales(x: Nvfp4Tensor) -> Tensor:
    """In the nominal shape that GEMMs check: rows padded to 128, and columns to 4."""
    return swizzle(x.scales).view(-1, round_up(x.scales.shape[1], 4))


def cutlass_fp4_arguments(inputs: Nvfp4GemmInputs) -> tuple[Tensor | torch.dtype, ...]:
    """vLLM, SGLang and sgl-kernel share this signature. B is not transposed."""
    a, b = inputs.a, inputs.b
    return a.data, b.data, swizzled_scales(a), swizzled_scales(b), inputs.alpha(), inputs.dtype


def from_swizzled(raw: tuple[Tensor, Tensor], global_scale: Tensor | None = None) -> Cast:
    """Decode NVFP4 codes and their swizzled scales."""
    data, scales = raw
    linear = unswizzle(scales, len(data), 2 * data.shape[1] // BLOCK_SIZE)
    return Cast(data.view(torch.uint8), linear.view(torch.float8_e4m3fn), global_scale)


def mx_casts(raw: list[tuple[Tensor, Tensor]]) -> Cast | list[Cast]:
    """Decode the codes and scales of one dimension, or of both."""
    casts = [Cast(*part) for part in raw]
    return casts if len(casts) > 1 else casts[0]


def rht_casts(raw: list[tuple[Tensor, Tensor, Tensor]]) -> list[Cast]:
    """Decode the codes, swizzled scales and amax of the rows, and of the columns."""
    return [from_swizzled((data, scales), scale_from_amax(amax)) for data, scales, amax in raw]


def scale_from_amax(amax: Tensor) -> Tensor:
    return E4M3.largest * E2M1.largest / amax.double()


def marlin_layer(inputs: W4A16Inputs) -> Any:
    """A layer as loaded from a checkpoint: linear scales, and the global scale that decodes."""
    b, layer = inputs.b, torch.nn.Module()
    attributes = {
        "weight": b.data,
        "weight_scale": b.scales,
        "weight_global_scale": (1 / b.global_scale).reshape(1),
        "output_size_per_partition": len(b.data),
        "input_size_per_partition": b.columns,
        "params_dtype": inputs.a.dtype,
        "workspace": None,  # Newer vLLM keeps its own.
    }
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def marlin_arguments(inputs: W4A16Inputs, layer: Any) -> tuple[Any, ...]:
    weights = layer.weight, layer.weight_scale, layer.weight_global_scale
    return inputs.a, *weights, layer.workspace, len(inputs.b.data), inputs.b.columns


def fits_marlin(inputs: W4A16Inputs) -> bool:
    """Marlin's smallest tiles are 64 x 128 and 128 x 64."""
    n, k = len(inputs.b.data), inputs.b.columns
    return n % 64 == k % 64 == 0 and 0 in (n % 128, k % 128)


def fp8_layer(inputs: Fp8LinearInputs) -> Any:
    """A layer as loaded from a checkpoint. It holds copies, since loaders requantise in place."""
    layer: Any = torch.nn.Module()
    layer.weight = torch.nn.Parameter(inputs.b.data.clone(), requires_grad=False)
    layer.weight_scale_inv = torch.nn.Parameter(inputs.b.scales.clone(), requires_grad=False)
    layer.weight_block_size = list(inputs.b.block)
    return layer
