"""NVFP4 quantisation, to packed codes and swizzled scales, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowbench.harness.formats.layouts import round_up
from narrowbench.harness.kernels import tiles
from narrowbench.harness.kernels.launch import KernelTile, on_device_of, require_castable
from narrowbench.harness.kernels.packed import bits_of, float_of, reciprocal
from narrowbench.harness.kernels.rounding import e2m1_words, e4m3_pair, e4m3_value, is_finite

SIZE = tl.constexpr(16)
# Small inputs need many short programs to fill the GPU.
SMALL_TILE, LARGE_TILE = KernelTile(16, 64, 4), KernelTile(32, 128, 4, span=16)
_LARGE_ELEMENTS = 1 << 21


def cast_nvfp4(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise a BF16 or FP16 matrix to NVFP4: packed E2M1 codes and swizzled E4M3 scales.

    `global_scale` is one float32 on x's device: the encode scale, up to 2^117.
    """
    m, k = require_castable(x, 1, SIZE.value)
    is_tensor = isinstance(global_scale, Tensor)
    if not (is_tensor and global_scale.dtype == torch.float32 and global_scale.numel() == 1):
        raise TypeError("global_scale must be a tensor of one float32")
    data, scales = empty_nvfp4(x, m, k)
    tile = LARGE_TILE if x.numel() >= _LARGE_ELEMENTS else SMALL_TILE
    with on_device_of(x, global_scale):
        _cast[tile.grid(len(scales), k)](
            x, global_scale, data, scales, m, k, fp16=x.dtype == torch.float16, **tile.options
        )
    return data, scales.view(torch.float8_e4m3fn)


def scale_shape(rows: int, columns: int) -> tuple[int, int]:
    return round_up(rows, 128), round_up(columns // SIZE.value, 4)


def empty_nvfp4(x: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    data = x.new_empty(rows, columns // 2, dtype=torch.uint8)
    return data, data.new_empty(scale_shape(rows, columns))


@triton.jit
def settle_ties(g: tl.tensor, fp16: tl.constexpr) -> tl.tensor:
    """Nudge the global scale, so that float32 arithmetic rounds as exact arithmetic would.

    A value x is near a tie when x g is near an odd number below 128, times a power of two. So g is
    near a ratio of 7 bits to x's 8 or 11. Such ratios lie 2^-18 apart, so at most one is near g,
    and every near tie of the tensor falls on the same side. This finds that side by trying each
    odd number, two in each lane of a warp.
    """
    mantissa = float_of(bits_of(g) & 0x7FFFFF | 0x3F800000)
    high, last_bit = float_of(bits_of(mantissa) & -0x1000), 1 << (13 if fp16 else 16)
    sides = tl.zeros((32,), tl.int32)
    for first in tl.static_range(1, 128, 64):
        odd = (first + 2 * tl.arange(0, 32)).to(tl.float32)
        x = float_of(bits_of(odd * reciprocal(mantissa)) + last_bit // 2 & -last_bit)
        excess = (x * high - odd) + x * (mantissa - high)  # Each product is exact.
        is_near = (excess != 0) & (tl.abs(excess) < odd * (1.25 * 2.0**-20))
        sides += tl.where(is_near, tl.where(excess > 0, 1, -1), 0)
    side = tl.sum(sides)
    return g * (1 + tl.where(side > 0, 1.375, tl.where(side < 0, -1.375, 0.0)) * 2.0**-20)


@triton.jit
def encode(
    run: tl.tuple, largest: tl.tensor, g: tl.tensor, fp16: tl.constexpr, key: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """Give the words of a run's codes, and its block's E4M3 byte."""
    sixth = g * (1 / 6)
    # Dropping three bits brings a true tie back from float32's errors.
    size = float_of(bits_of(float_of(largest) * sixth) + 4 & -8)
    code = e4m3_pair(size, tl.zeros_like(size))
    to_unit = tl.where(code > 0, sixth * reciprocal(e4m3_value(code)), 0.0)
    scale = tl.where(is_finite(largest), code, 0x7F).to(tl.uint8)
    return e2m1_words(run, to_unit, fp16, key), scale


@triton.jit
def swizzled_offset(row: tl.tensor, block: tl.tensor, k: int) -> tl.tensor:
    tile = (row >> 7) * tl.cdiv(k, 4 * SIZE) + (block >> 2)
    return tile * 512 + ((row & 31) * 16 + (row >> 5 & 3) * 4 + (block & 3))


@triton.jit
def store_swizzled(
    target: tl.tensor,
    scales: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    m: int,
    k: int,
) -> None:
    """Store a tile's scales in the swizzled layout.

    Blocks past the matrix were loaded as zeros, and so fill the padding. Offsets add up, because a
    tile's sides are powers of two that divide its corner.
    """
    rows_left, columns_left = tl.cdiv(m, 128) * 128 - top, tl.cdiv(k, 64) * 64 - left
    inside = (row < rows_left.to(tl.int32)) & (column < columns_left.to(tl.int32))
    target += swizzled_offset(top, left // SIZE, k)
    tl.store(
        target + swizzled_offset(row, column // SIZE, k), scales, inside & (column % SIZE == 0)
    )


@triton.jit
def cast_rows(
    run: tl.tuple,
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
    """Cast a tile along its rows, and store its codes and scales.

    With a `key`, rounding is stochastic, and uses the next rows x columns / 4 counters.
    """
    span: tl.constexpr = 2 * len(run)
    row, column = tiles.row_runs(rows, columns, span)
    keys = None if key is None else key + (row * columns + column) // 4
    words, scale = encode(run, tiles.block_largest(run, SIZE, fp16), g, fp16, keys)
    tiles.store_along_rows(data, words, top, left, m, k, rows, columns, span)
    store_swizzled(scales, scale, top, left, row, column, m, k)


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
    span: tl.constexpr,
) -> None:
    top, left = tiles.corner(tl.program_id(0), k, rows, columns, group)
    g = tl.load(global_scale)
    run = tiles.load_along_rows(x, top, left, m, k, rows, columns, span)
    cast_rows(run, settle_ties(g, fp16), data, scales, top, left, m, k, rows, columns, fp16)
