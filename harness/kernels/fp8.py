"""FP8 activation quantisation, with one float32 scale for each 1 x 128."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from harness.formats.layouts import round_up
from harness.kernels import tiles
from harness.kernels.launch import Tile, converts_fp8, require_castable
from harness.kernels.rounding import e4m3_pair, float_of, is_finite

_SIZE = tl.constexpr(128)
# Small inputs need many short programs to fill the GPU.
SMALL_TILE, LARGE_TILE = Tile(4, 128, 4), Tile(8, 128, 1)
_LARGE_ELEMENTS = 1 << 21


def cast_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """The scales are column-major, with columns aligned as DeepGEMM and FlashInfer need."""
    m, k = require_castable(x, 1, _SIZE.value)
    data = torch.empty_like(x, dtype=torch.uint8)
    scales = x.new_empty(k // _SIZE.value, round_up(m, 4), dtype=torch.float32)
    tile = LARGE_TILE if x.numel() >= _LARGE_ELEMENTS else SMALL_TILE
    _cast[tile.grid(m, k)](
        x,
        data,
        scales,
        m,
        k,
        scales.stride(0),
        fp16=x.dtype == torch.float16,
        native=converts_fp8(x),
        **tile.options,
    )
    return data.view(torch.float8_e4m3fn), scales.T[:m]


@triton.jit
def _quotient(x: tl.tensor, scale: tl.tensor, native: tl.constexpr) -> tl.tensor:
    """x / scale, rounded as a division would be, from one reciprocal for the block."""
    if native:
        # The remainder of a tiny value would underflow.
        boost = tl.where(scale < 2.0**-60, 2.0**60, 1.0)
        x, scale = x * boost, scale * boost
        reciprocal = tl.div_rn(1.0, scale)
        estimate = x * reciprocal
        return tl.fma(tl.fma(estimate, scale, x * -1.0), reciprocal * -1.0, estimate)
    # Triton's interpreter does not fuse.
    return tl.div_rn(x, scale)


@triton.jit
def _cast(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    m: int,
    k: int,
    scale_stride: int,
    fp16: tl.constexpr,
    native: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    group: tl.constexpr,
) -> None:
    top, left = tiles.corner(k, rows, columns, group)
    _, even, odd, largest = tiles.load_along_rows(x, top, left, m, k, rows, columns, _SIZE, fp16)
    scale = tl.maximum(tl.div_rn(float_of(largest), 448.0), 2.0**-126)
    pairs = e4m3_pair(_quotient(even, scale, native), _quotient(odd, scale, native), native)
    tiles.store_along_rows(data, pairs, top, left, m, k, rows, 8)
    row, block = tiles.row_blocks(rows, columns // _SIZE)
    row, block = top + row, left // _SIZE + block
    scale = tl.where(is_finite(largest), scale, float("nan"))
    tl.store(scales + block * scale_stride + row, scale, (row < m) & (block < k // _SIZE))
