"""Device functions that move a tile of 16-bit values, and its codes.

Along rows, a tile is (blocks, pairs), with two values in each word. Down columns, it is a
tuple of (blocks, columns) slices, one for each place in a block, so no block spans threads.
Offsets within a tile are 32-bit, and those of a tile's corner 64-bit.
"""

import triton
import triton.language as tl

from harness.kernels.rounding import bits_of, larger_size, widen, widen_pairs


@triton.jit
def corner(
    k: int, rows: tl.constexpr, columns: tl.constexpr, group: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Programs go down `group` tiles, then across, so that transposed writes meet in L2."""
    program, across = tl.program_id(0), tl.cdiv(k, columns)
    down = program // (group * across) * group + program % group
    return down.to(tl.int64) * rows, (program // group % across).to(tl.int64) * columns


@triton.jit
def row_blocks(rows: tl.constexpr, blocks: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """One index for both keeps neighbouring threads on neighbouring memory."""
    index = tl.arange(0, rows * blocks)[:, None]
    return index // blocks, index % blocks


@triton.jit
def _row_places(
    top: tl.tensor,
    left: tl.tensor,
    m: int,
    k: int,
    rows: tl.constexpr,
    columns: tl.constexpr,
    size: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """In pairs of values: the corner, the offsets from it, and which of them exist."""
    row, block = row_blocks(rows, columns // size)
    pair, stride = tl.arange(0, size // 2)[None, :], k // size * (size // 2)
    inside = (row < (m - top).to(tl.int32)) & (block * size < (k - left).to(tl.int32))
    return top * stride + left // 2, row * stride + block * (size // 2) + pair, inside


@triton.jit
def load_along_rows(
    x: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    m: int,
    k: int,
    rows: tl.constexpr,
    columns: tl.constexpr,
    size: tl.constexpr,
    fp16: tl.constexpr,
) -> tl.tuple:
    """Give the words, their even and odd values, and the bits of each block's amax."""
    start, offsets, inside = _row_places(top, left, m, k, rows, columns, size)
    words = tl.load(x.to(tl.pointer_type(tl.int32)) + start + offsets, inside, other=0)
    even, odd = widen_pairs(words, fp16)
    return words, even, odd, tl.max(bits_of(larger_size(even, odd)), 1, keep_dims=True)


@triton.jit
def store_along_rows(
    data: tl.tensor,
    pairs: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    m: int,
    k: int,
    rows: tl.constexpr,
    width: tl.constexpr,
) -> None:
    size: tl.constexpr = 2 * pairs.shape[1]
    start, offsets, inside = _row_places(top, left, m, k, rows, pairs.shape[0] // rows * size, size)
    dtype: tl.constexpr = tl.int16 if width == 8 else tl.int8
    tl.store(data.to(tl.pointer_type(dtype)) + start + offsets, pairs.to(dtype), inside)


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
    fp16: tl.constexpr,
) -> tl.tuple:
    first_row, column = tl.arange(0, rows // size)[:, None] * size, tl.arange(0, columns)[None, :]
    inside = (first_row < (m - top).to(tl.int32)) & (column < (k - left).to(tl.int32))
    first = x.to(tl.pointer_type(tl.int16)) + top * k + left + (first_row * k + column)
    slices = ()
    for place in tl.static_range(size):
        slices += (widen(tl.load(first + place * k, inside, other=0), fp16),)
    return slices


@triton.jit
def largest_of(slices: tl.tuple) -> tl.tensor:
    largest = slices[0]
    for place in tl.static_range(1, len(slices)):
        largest = larger_size(largest, slices[place])
    return bits_of(largest)


@triton.jit
def store_down_columns(
    data: tl.tensor,
    pairs: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    m: int,
    k: int,
    width: tl.constexpr,
) -> None:
    """Write the transpose. Codes are packed into words first, so little crosses between threads."""
    size: tl.constexpr = 2 * len(pairs)
    per_word: tl.constexpr = 16 // width
    count: tl.constexpr = len(pairs) // per_word
    words = ()
    for index in tl.static_range(count):
        word = pairs[index * per_word]
        for place in tl.static_range(1, per_word):
            word += pairs[index * per_word + place] << (2 * place * width)
        words += (word,)

    tile = tl.permute(_stacked(words), 1, 0, 2)
    tile = tl.reshape(tile, tile.shape[0], tile.shape[1] * count)
    column, word_index = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    stride, first = m // size * count, top // size * count
    inside = (word_index < (stride - first).to(tl.int32)) & (column < (k - left).to(tl.int32))
    target = data.to(tl.pointer_type(tl.int32)) + left * stride + first
    tl.store(target + (column * stride + word_index), tile, inside)


@triton.jit
def _stacked(w: tl.tuple) -> tl.tensor:
    if len(w) == 2:
        joined = tl.join(w[0], w[1])
    elif len(w) == 4:
        joined = tl.join(tl.join(w[0], w[2]), tl.join(w[1], w[3]))
    else:
        evens = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6]))
        joined = tl.join(evens, tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7])))
    return tl.reshape(joined, w[0].shape[0], w[0].shape[1], len(w))
