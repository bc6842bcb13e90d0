"""FP8 activation quantisation, with one float32 scale for each 1 x 128."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowbench.harness.formats.layouts import round_up
from narrowbench.harness.kernels import tiles
from narrowbench.harness.kernels.launch import KernelTile, on_device_of, require_castable
from narrowbench.harness.kernels.packed import INTERPRETED, float_of, reciprocal
from narrowbench.harness.kernels.rounding import e4m3_words, is_finite

_SIZE = tl.constexpr(128)
TILE = KernelTile(16, 128, 4, span=16)


def cast_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise a BF16 or FP16 matrix to FP8 E4M3 codes, and a float32 scale for each 1 x 128.

    The scales are column-major, with columns aligned as DeepGEMM and FlashInfer need.
    """
    m, k = require_castable(x, 1, _SIZE.value)
    data = torch.empty_like(x, dtype=torch.uint8)
    scales = x.new_empty(k // _SIZE.value, round_up(m, 4), dtype=torch.float32)
    with on_device_of(x):
        _cast[TILE.grid(m, k)](
            x, data, scales, m, k, scales.stride(0), fp16=x.dtype == torch.float16, **TILE.options
        )
    return data.view(torch.float8_e4m3fn), scales.T[:m]


@triton.jit
def _quotient(x: tl.tensor, divisor: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """Round as a division would, for an x of 11 bits and an inverse that is nearly right."""
    if INTERPRETED:  # Its multiply-add is not fused.
        return tl.div_rn(x, divisor)
    estimate = x * inverse
    return tl.fma(tl.fma(estimate, divisor, x * -1.0), inverse * -1.0, estimate)


@triton.jit
def _scaled(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    # The remainder of a tiny value would underflow.
    boost = tl.where(scale < 2.0**-60, 2.0**60, 1.0)
    return _quotient(x * boost, scale * boost, reciprocal(scale * boost))


@triton.jit
def _cast(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    m: int,
    k: tl.constexpr,  # Small inputs feel every instruction, and a layer has only one K.
    scale_stride: int,
    fp16: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    group: tl.constexpr,
    span: tl.constexpr,
) -> None:
    top, left = tiles.corner(tl.program_id(0), k, rows, columns, group)
    run = tiles.load_along_rows(x, top, left, m, k, rows, columns, span)
    largest = tiles.block_largest(run, _SIZE, fp16)
    scale = tl.maximum(_quotient(float_of(largest), 448.0, 1 / 448), 2.0**-126)
    words = e4m3_words(run, _scaled, scale, fp16)
    tiles.store_along_rows(data, words, top, left, m, k, rows, columns, span)
    row, column = tiles.row_runs(rows, columns, span)
    inside = (row < (m - top).to(tl.int32)) & (column < (k - left).to(tl.int32))
    target = scales + left // _SIZE * scale_stride + top + (column // _SIZE * scale_stride + row)
    scale = tl.where(is_finite(largest), scale, float("nan"))
    tl.store(target, scale, inside & (column % _SIZE == 0))
