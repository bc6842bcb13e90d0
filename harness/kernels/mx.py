"""MXFP8 and MXFP4 casts: along rows, down columns, or both in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from harness.kernels import tiles
from harness.kernels.launch import Tile, converts_fp8, require_castable
from harness.kernels.rounding import e2m1_pair, e2m1_signs, e4m3_pair, float_of, is_finite

BLOCK_SIZE = 32
_SIZE = tl.constexpr(BLOCK_SIZE)
_WIDTHS = {"mxfp8": 8, "mxfp4": 4}
# By the dimensions and the width of a code.
TILES = {
    ((0,), 8): Tile(1, 2048, 4),
    ((0,), 4): Tile(4, 1024, 2),
    ((1,), 8): Tile(256, 64, 4, group=2),
    ((1,), 4): Tile(128, 128, 4),
    ((0, 1), 8): Tile(128, 64, 4, group=8),
    ((0, 1), 4): Tile(128, 64, 4, group=8),
}


def cast_mx(
    x: Tensor, format: str, scaling: str, dims: tuple[int, ...]
) -> list[tuple[Tensor, Tensor]]:
    """For each of `dims`, give codes and E8M0 bytes. Those for 1 are of the transpose."""
    m, k = require_castable(x, *(BLOCK_SIZE if dim in dims else 1 for dim in (1, 0)))
    width = _WIDTHS[format]
    outputs = {dim: _empty(x, *((k, m) if dim else (m, k)), width) for dim in dims}
    tile, absent = TILES[dims, width], (None, None)
    _cast[tile.grid(m, k)](
        x,
        *outputs.get(0, absent),
        *outputs.get(1, absent),
        m,
        k,
        width=width,
        rceil=scaling == "rceil",
        fp16=x.dtype == torch.float16,
        native=converts_fp8(x),
        **tile.options,
    )
    dtype = torch.float8_e4m3fn if width == 8 else torch.uint8
    return [(data.view(dtype), scales) for data, scales in outputs.values()]


def _empty(x: Tensor, rows: int, columns: int, width: int) -> tuple[Tensor, Tensor]:
    data = x.new_empty(rows, columns * width // 8, dtype=torch.uint8)
    return data, data.new_empty(rows, columns // BLOCK_SIZE)


@triton.jit
def _scale(
    largest: tl.tensor, width: tl.constexpr, rceil: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Give a block's E8M0 byte, and the factor that encodes its values."""
    # This carries into the exponent just when the mantissa exceeds the largest element's.
    carry: tl.constexpr = (0x1FFFFF if width == 8 else 0x3FFFFF) if rceil else 0
    biased = tl.maximum(((largest + carry) >> 23) - (8 if width == 8 else 2), 0)
    return tl.where(is_finite(largest), biased, 255).to(tl.uint8), float_of((254 - biased) << 23)


@triton.jit
def _pair(
    even: tl.tensor,
    odd: tl.tensor,
    width: tl.constexpr,
    native: tl.constexpr,
    signs: tl.tensor = None,
) -> tl.tensor:
    return e4m3_pair(even, odd, native) if width == 8 else e2m1_pair(even, odd, 1.0, signs)


@triton.jit
def _cast(
    x: tl.tensor,
    row_data: tl.tensor,
    row_scales: tl.tensor,
    column_data: tl.tensor,
    column_scales: tl.tensor,
    m: int,
    k: int,
    width: tl.constexpr,
    rceil: tl.constexpr,
    fp16: tl.constexpr,
    native: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    group: tl.constexpr,
) -> None:
    top, left = tiles.corner(k, rows, columns, group)
    if column_data is not None:
        slices = tiles.load_down_columns(x, top, left, m, k, rows, columns, _SIZE, fp16)
        scales, factor = _scale(tiles.largest_of(slices), width, rceil)
        pairs = ()
        for place in tl.static_range(0, _SIZE, 2):
            pairs += (_pair(slices[place] * factor, slices[place + 1] * factor, width, native),)
        tiles.store_down_columns(column_data, pairs, top, left, m, k, width)
        block = top // _SIZE + tl.arange(0, rows // _SIZE)[:, None]
        column = left + tl.arange(0, columns)[None, :]
        inside = (block < m // _SIZE) & (column < k)
        tl.store(column_scales + column * (m // _SIZE) + block, scales, inside)
    if row_data is not None:
        words, even, odd, largest = tiles.load_along_rows(
            x, top, left, m, k, rows, columns, _SIZE, fp16
        )
        scales, factor = _scale(largest, width, rceil)
        row_pairs = _pair(even * factor, odd * factor, width, native, e2m1_signs(words))
        tiles.store_along_rows(row_data, row_pairs, top, left, m, k, rows, width)
        row, block = tiles.row_blocks(rows, columns // _SIZE)
        row, block = top + row, left // _SIZE + block
        inside = (row < m) & (block < k // _SIZE)
        tl.store(row_scales + row * (k // _SIZE) + block, scales, inside)
