"""NVFP4 quantisation, to packed codes and swizzled scales, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from harness.formats.layouts import round_up
from harness.kernels import tiles
from harness.kernels.launch import Tile, require_castable
from harness.kernels.rounding import (
    bits_of,
    e2m1_pair,
    e2m1_signs,
    e4m3_code,
    e4m3_value,
    float_of,
    is_finite,
    noise_from,
    random_word,
)

SIZE = tl.constexpr(16)
SMALL_TILE, LARGE_TILE = Tile(16, 64, 4), Tile(8, 256, 2)
_LARGE_ELEMENTS = 1 << 21


def cast_nvfp4(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """`global_scale` is one float32 on x's device: the encode scale, up to 2^117."""
    m, k = require_castable(x, 1, SIZE.value)
    data, scales = empty_nvfp4(x, m, k)
    tile = LARGE_TILE if x.numel() >= _LARGE_ELEMENTS else SMALL_TILE
    _cast[tile.grid(len(scales), k)](
        x, global_scale, data, scales, m, k, fp16=x.dtype == torch.float16, **tile.options
    )
    return data, scales.view(torch.float8_e4m3fn)


def empty_nvfp4(x: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    data = x.new_empty(rows, columns // 2, dtype=torch.uint8)
    return data, data.new_empty(round_up(rows, 128), round_up(columns // SIZE.value, 4))


@triton.jit
def settle_ties(g: tl.tensor, fp16: tl.constexpr) -> tl.tensor:
    """Nudge the global scale, so that float32 arithmetic rounds as exact arithmetic would.

    A value x is near a tie when x g is near a number of 7 bits, so when g is near a ratio of 7
    bits to x's 8 or 11. Such ratios lie 2^-18 apart, so at most one is near g, and every near tie
    of the tensor falls on the same side. This finds that side by trying each mantissa of x.
    """
    count: tl.constexpr = 1024 if fp16 else 128
    x = (count + tl.arange(0, count)).to(tl.float32)
    mantissa = float_of(bits_of(g) & 0x7FFFFF | 0x3F800000)
    high = float_of(bits_of(mantissa) & -0x1000)
    nearest = float_of(bits_of(x * mantissa) + 0x10000 & -0x20000)
    excess = (x * high - nearest) + x * (mantissa - high)  # Each product is exact.
    side = tl.sum(tl.where(tl.abs(excess) < nearest * 2.0**-19, excess, 0.0))
    return g * (1 + tl.where(side > 0, 1.5, tl.where(side < 0, -1.5, 0.0)) * 2.0**-20)


@triton.jit
def block_scale(largest: tl.tensor, g: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Give a block's E4M3 byte, and the factor that encodes its values."""
    # Dropping three bits brings a true tie back from float32's errors.
    size = float_of(bits_of(tl.minimum(float_of(largest) * g * (1 / 6), 448.0)) + 4 & -8)
    code = e4m3_code(size)
    factor = tl.where(code > 0, tl.div_rn(g, e4m3_value(tl.maximum(code, 1))), 0.0)
    return tl.where(is_finite(largest), code, 0x7F).to(tl.uint8), factor


@triton.jit
def store_swizzled(
    target: tl.tensor, scales: tl.tensor, row: tl.tensor, block: tl.tensor, m: int, k: int
) -> None:
    """Blocks past the matrix were loaded as zeros, and so fill the padding."""
    across, row, block = tl.cdiv(k, 4 * SIZE), row.to(tl.int32), block.to(tl.int32)
    tile = (row >> 7).to(tl.int64) * across + (block >> 2)
    within = (row & 31) * 16 + (row >> 5 & 3) * 4 + (block & 3)
    inside = (row >> 7 < tl.cdiv(m, 128)) & (block >> 2 < across)
    tl.store(target + tile * 512 + within, scales, inside)


@triton.jit
def cast_rows(
    x: tl.tensor,
    g: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    m: int,
    k: int,
    rows: tl.constexpr,
    columns: tl.constexpr,
    fp16: tl.constexpr,
    key: tl.tensor = None,
) -> None:
    """With a `key`, rounding is stochastic."""
    words, even, odd, largest = tiles.load_along_rows(x, top, left, m, k, rows, columns, SIZE, fp16)
    scale, factor = block_scale(largest, settle_ties(g, fp16))
    row, block = tiles.row_blocks(rows, columns // SIZE)
    if key is None:
        pairs = e2m1_pair(even, odd, factor, e2m1_signs(words))
    else:
        word = random_word(key + (row * columns + block * SIZE + tl.arange(0, SIZE // 2)[None, :]))
        noises = noise_from(word, 2), noise_from(word, 3)
        pairs = e2m1_pair(even, odd, factor, e2m1_signs(words), noises[0], noises[1])
    tiles.store_along_rows(data, pairs, top, left, m, k, rows, 4)
    store_swizzled(scales, scale, top + row, left // SIZE + block, m, k)


@triton.jit
def _cast(
    x: tl.tensor,
    global_scale: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    m: int,
    k: int,
    fp16: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    group: tl.constexpr,
) -> None:
    top, left = tiles.corner(k, rows, columns, group)
    cast_rows(x, tl.load(global_scale), data, scales, top, left, m, k, rows, columns, fp16)
