"""MXFP8 and MXFP4 casts: along rows, down columns, or both in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowbench.harness.kernels import tiles
from narrowbench.harness.kernels.launch import KernelTile, on_device_of, require_castable
from narrowbench.harness.kernels.packed import float_of
from narrowbench.harness.kernels.rounding import e2m1_words, e4m3_words, is_finite, largest_of

BLOCK_SIZE = 32
_SIZE = tl.constexpr(BLOCK_SIZE)
_WIDTHS = {"mxfp8": 8, "mxfp4": 4}
# By the dimensions and the width of a code.
TILES = {
    ((0,), 8): KernelTile(1, 2048, 4),
    ((0,), 4): KernelTile(1, 2048, 4, span=16),
    ((1,), 8): KernelTile(256, 64, 4, group=2),
    ((1,), 4): KernelTile(128, 64, 4),
    ((0, 1), 8): KernelTile(128, 64, 4, group=8, span=16),
    ((0, 1), 4): KernelTile(128, 64, 4, group=8, span=16),
}


def cast_mx(
    x: Tensor, format: str, *, scaling: str = "floor", dims: tuple[int, ...] = (0,)
) -> list[tuple[Tensor, Tensor]]:
    """Quantise a BF16 or FP16 matrix to "mxfp8" or "mxfp4" codes and E8M0 scale bytes.

    There is one pair for each of `dims`. Blocks run along the rows for 0, and down the columns for
    1, whose pair describes the transpose.
    """
    dims = tuple(dims)
    for name, value, allowed in (
        ("format", format, tuple(_WIDTHS)),
        ("scaling", scaling, ("floor", "rceil")),
        ("dims", dims, ((0,), (1,), (0, 1))),
    ):
        if value not in allowed:
            raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, not {value!r}")
    m, k = require_castable(x, *(BLOCK_SIZE if dim in dims else 1 for dim in (1, 0)))
    width = _WIDTHS[format]
    outputs = {dim: _empty(x, *((k, m) if dim else (m, k)), width) for dim in dims}
    tile, absent = TILES[dims, width], (None, None)
    with on_device_of(x):
        _cast[tile.grid(m, k)](
            x,
            *outputs.get(0, absent),
            *outputs.get(1, absent),
            m,
            k,
            width=width,
            rceil=scaling == "rceil",
            fp16=x.dtype == torch.float16,
            **tile.options,
        )
    dtype = torch.float8_e4m3fn if width == 8 else torch.uint8
    return [(data.view(dtype), scales) for data, scales in outputs.values()]


def _empty(x: Tensor, rows: int, columns: int, width: int) -> tuple[Tensor, Tensor]:
    data = x.new_empty(rows, columns * width // 8, dtype=torch.uint8)
    return data, data.new_empty(rows, columns // BLOCK_SIZE)


@triton.jit
def _product(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return x * factor


@triton.jit
def _encode(
    run: tl.tuple, largest: tl.tensor, width: tl.constexpr, rceil: tl.constexpr, fp16: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """Give the words of a run's codes, and its block's E8M0 byte."""
    # This carries into the exponent just when the mantissa exceeds the largest element's.
    carry: tl.constexpr = (0x1FFFFF if width == 8 else 0x3FFFFF) if rceil else 0
    biased = tl.maximum(((largest + carry) >> 23) - (8 if width == 8 else 2), 0)
    factor = float_of((254 - biased) << 23)
    if width == 8:
        words = e4m3_words(run, _product, factor, fp16)
    else:
        words = e2m1_words(run, factor * (1 / 6), fp16)
    return words, tl.where(is_finite(largest), biased, 255).to(tl.uint8)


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
    rows: tl.constexpr,
    columns: tl.constexpr,
    group: tl.constexpr,
    span: tl.constexpr,
) -> None:
    top, left = tiles.corner(tl.program_id(0), k, rows, columns, group)
    rows_left, columns_left = (m - top).to(tl.int32), (k - left).to(tl.int32)
    if column_data is not None:
        down = tiles.as_run(tiles.load_down_columns(x, top, left, m, k, rows, columns, _SIZE))
        words, scales = _encode(down, largest_of(down, fp16), width, rceil, fp16)
        tiles.store_down_columns(column_data, words, top, left, m, k, _SIZE)
        block, column = tl.arange(0, rows // _SIZE)[:, None], tl.arange(0, columns)[None, :]
        inside = (block < rows_left // _SIZE) & (column < columns_left)
        target = column_scales + left * (m // _SIZE) + top // _SIZE
        tl.store(target + (column * (m // _SIZE) + block), scales, inside)
    if row_data is not None:
        run = tiles.load_along_rows(x, top, left, m, k, rows, columns, span)
        words, scales = _encode(run, tiles.block_largest(run, _SIZE, fp16), width, rceil, fp16)
        tiles.store_along_rows(row_data, words, top, left, m, k, rows, columns, span)
        row, column = tiles.row_runs(rows, columns, span)
        inside = (row < rows_left) & (column < columns_left) & (column % _SIZE == 0)
        target = row_scales + top * (k // _SIZE) + left // _SIZE
        tl.store(target + (row * (k // _SIZE) + column // _SIZE), scales, inside)
