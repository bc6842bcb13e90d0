"""Device functions that move a tile of 16-bit values, and its codes.

Each thread gets runs of neighbouring values: `span` of them along a row, or a whole block down a
column. Offsets within a tile are 32-bit, and those of a tile's corner 64-bit.
"""

import triton
import triton.language as tl

from narrowbench.harness.kernels.packed import pair_of
from narrowbench.harness.kernels.rounding import largest_of


@triton.jit
def corner(
    program: tl.tensor, k: int, rows: tl.constexpr, columns: tl.constexpr, group: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Give the top row and the left column of a program's tile.

    Programs go down `group` tiles, then across, so that transposed writes meet in L2.
    """
    stack, across = program.to(tl.uint32) // group, tl.cast(tl.cdiv(k, columns), tl.uint32)
    down = stack // across * group + program.to(tl.uint32) % group
    return down.to(tl.int64) * rows, (stack % across).to(tl.int64) * columns


@triton.jit
def row_runs(
    rows: tl.constexpr, columns: tl.constexpr, span: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Give each run's row and first column. One index keeps neighbours on neighbouring memory."""
    index = tl.arange(0, rows * columns // span)
    return index // (columns // span), index % (columns // span) * span


@triton.jit
def _row_words(
    matrix: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    m: int,
    k: int,
    rows: tl.constexpr,
    columns: tl.constexpr,
    span: tl.constexpr,
    count: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Give where each run's `count` words begin, and whether the run is inside the matrix."""
    row, column = row_runs(rows, columns, span)
    inside = (row < (m - top).to(tl.int32)) & (column < (k - left).to(tl.int32))
    start = matrix.to(tl.pointer_type(tl.int32)) + (top * (k // span) + left // span) * count
    return (start + (row * (k // span) + column // span) * count)[:, None], inside[:, None]


@triton.jit
def load_along_rows(
    x: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    m: int,
    k: int,
    rows: tl.constexpr,
    columns: tl.constexpr,
    span: tl.constexpr,
) -> tl.tuple:
    first, inside = _row_words(x, top, left, m, k, rows, columns, span, span // 2)
    run = ()
    for start in tl.static_range(0, span // 2, 4):
        words = tl.load(first + (start + tl.arange(0, 4))[None, :], inside, other=0)
        evens, odds = tl.split(tl.reshape(words, words.shape[0], 2, 2))
        zero, two = tl.split(evens)
        one, three = tl.split(odds)
        run += (zero, one, two, three)
    return run


@triton.jit
def block_largest(run: tl.tuple, size: tl.constexpr, fp16: tl.constexpr) -> tl.tensor:
    """Give, for each run along a row, the bits of its block's amax."""
    largest = largest_of(run, fp16)
    if size > 2 * len(run):
        blocks = tl.reshape(largest, largest.shape[0] * 2 * len(run) // size, size // 2 // len(run))
        shared = tl.broadcast_to(tl.max(blocks, 1, keep_dims=True), blocks.shape)
        largest = tl.reshape(shared, largest.shape)
    return largest


@triton.jit
def store_along_rows(
    data: tl.tensor,
    words: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    m: int,
    k: int,
    rows: tl.constexpr,
    columns: tl.constexpr,
    span: tl.constexpr,
) -> None:
    first, inside = _row_words(data, top, left, m, k, rows, columns, span, len(words))
    tl.store(first + tl.arange(0, len(words))[None, :], _stacked(words), inside)


@triton.jit
def load_down_columns(
    x: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    m: int,
    k: int,
    rows: tl.constexpr,
    columns: tl.constexpr,
    size: tl.constexpr,
) -> tl.tuple:
    """Give a (blocks, columns) slice of 16-bit integers for each place in a block."""
    first_row, column = tl.arange(0, rows // size)[:, None] * size, tl.arange(0, columns)[None, :]
    inside = (first_row < (m - top).to(tl.int32)) & (column < (k - left).to(tl.int32))
    first = x.to(tl.pointer_type(tl.int16)) + top * k + left + (first_row * k + column)
    slices = ()
    for place in tl.static_range(size):
        slices += (tl.load(first + place * k, inside, other=0),)
    return slices


@triton.jit
def as_run(slices: tl.tuple) -> tl.tuple:
    run = ()
    for place in tl.static_range(0, len(slices), 2):
        run += (pair_of(slices[place], slices[place + 1]),)
    return run


@triton.jit
def store_down_columns(
    data: tl.tensor,
    words: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    m: int,
    k: int,
    size: tl.constexpr,
) -> None:
    """Store a tile's codes in the transposed output."""
    count: tl.constexpr = len(words)
    tile = tl.permute(_stacked(words), 1, 0, 2)
    tile = tl.reshape(tile, tile.shape[0], tile.shape[1] * count)
    column, word_index = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    stride, first = m // size * count, top // size * count
    inside = (word_index < (stride - first).to(tl.int32)) & (column < (k - left).to(tl.int32))
    target = data.to(tl.pointer_type(tl.int32)) + left * stride + first
    tl.store(target + (column * stride + word_index), tile, inside)


@triton.jit
def _stacked(w: tl.tuple) -> tl.tensor:
    """Stack along a new last dimension."""
    if len(w) == 1:
        joined = w[0]
    elif len(w) == 2:
        joined = tl.join(w[0], w[1])
    elif len(w) == 4:
        joined = tl.join(tl.join(w[0], w[2]), tl.join(w[1], w[3]))
    else:
        evens = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6]))
        joined = tl.join(evens, tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7])))
    return tl.reshape(joined, w[0].shape + (len(w),))  # noqa: RUF005  Triton has no star.
