"""NVFP4 x NVFP4 on 16-bit tensor cores. A code times its scale is exact there."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

# Up to here a product is bound by reading B, so B is decoded on its way to the tensor cores.
# Above, it pays to decode each operand once and leave the product to cuBLAS.
FUSED_ROWS = 64
_DECODE_WORDS = 512
_SUM_ELEMENTS = 512
# Decoded FP16 values are 2^-7 of the true ones, since their scales must stay finite.
_FP16_GAIN = tl.constexpr(2.0**7)


@dataclass(frozen=True)
class Tile:
    columns: int
    words: int  # Of eight codes each, along K.
    warps: int
    stages: int
    programs: int  # K is split until there are this many.


TILE = Tile(64, 32, 4, 3, 512)


def gemm_nvfp4(
    a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, alpha: float, dtype: torch.dtype
) -> Tensor:
    """Give alpha A B^T. Codes are packed, and scales are E4M3, not swizzled."""
    if len(a) > FUSED_ROWS:
        operands = _decode(a, a_scales, dtype), _decode(b, b_scales, dtype).T
        return torch.addmm(operands[0].new_empty(len(a), len(b)), *operands, beta=0, alpha=alpha)
    m, n, words, tile = len(a), len(b), a.shape[1] // 4, TILE
    across, steps = triton.cdiv(n, tile.columns), triton.cdiv(words, tile.words)
    steps_each = triton.cdiv(steps, triton.cdiv(tile.programs, across))
    splits = triton.cdiv(steps, steps_each)
    out = a.new_empty(m, n, dtype=dtype)
    parts = a.new_empty(splits, m, n, dtype=torch.float32) if splits > 1 else out
    _multiply[across, splits](
        *_as_words(a, a_scales),
        *_as_words(b, b_scales),
        parts,
        alpha,
        m,
        n,
        words,
        steps_each,
        rows=max(16, triton.next_power_of_2(m)),
        columns=tile.columns,
        depth=tile.words,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        _sum[(triton.cdiv(m * n, _SUM_ELEMENTS),)](parts, out, m * n, splits, _SUM_ELEMENTS)
    return out


def _as_words(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return codes.view(torch.int32), scales.view(torch.uint8)


def _decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    out, blocks = codes.new_empty(len(codes), 2 * codes.shape[1], dtype=dtype), scales.numel()
    grid = (triton.cdiv(2 * blocks, _DECODE_WORDS),)
    _decode_all[grid](*_as_words(codes, scales), out, 2 * blocks, _DECODE_WORDS)
    return out


@triton.jit
def _factors(scale_bytes: tl.tensor) -> tl.tensor:
    """E4M3 times 2^7, as FP16."""
    shifted = (scale_bytes.to(tl.int16) << 7).to(tl.float16, bitcast=True)
    return shifted * tl.full((), 2.0**15, tl.float16)


@triton.jit
def _pair(words: tl.tensor, factors: tl.tensor, place: tl.constexpr) -> tl.tensor:
    """Decode codes `place` and `place + 4` of each word at once, into a new last dimension.

    Below FP16's top three exponent bits, a code's own bits mean 2^-14 of its value.
    """
    top = words << (12 - 4 * place)
    halves = top & -0x7FFF8000 | (top >> 3) & 0x0E000E00
    values = tl.join(halves.to(tl.int16), (halves >> 16).to(tl.int16))
    return values.to(tl.float16, bitcast=True) * tl.expand_dims(factors, -1)


@triton.jit
def _load(
    codes: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    words: int,
    depth: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    word, block = (
        first + tl.arange(0, depth)[None, :],
        first // 2 + tl.arange(0, depth // 2)[None, :],
    )
    packed = tl.load(codes + row * words + word, word < words, other=0)
    factors = _factors(tl.load(scales + row * (words // 2) + block, block < words // 2, other=0))
    return packed, tl.reshape(tl.join(factors, factors), packed.shape)


@triton.jit
def _multiply(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    out: tl.tensor,
    alpha: float,
    m: int,
    n: int,
    words: int,
    steps: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """B is the left operand, since tensor cores want that one tall. Both permute K alike."""
    row, column = tl.arange(0, rows), tl.program_id(0) * columns + tl.arange(0, columns)
    a_row, b_row = tl.minimum(row, m - 1)[:, None], tl.minimum(column, n - 1)[:, None].to(tl.int64)
    total = tl.zeros((columns, rows), tl.float32)
    for step in range(steps):
        first = (tl.program_id(1) * steps + step) * depth
        a_words, a_factors = _load(a, a_scales, a_row, first, words, depth)
        b_words, b_factors = _load(b, b_scales, b_row, first, words, depth)
        for place in tl.static_range(4):
            a_part = tl.reshape(_pair(a_words, a_factors, place), rows, 2 * depth)
            b_part = tl.reshape(_pair(b_words, b_factors, place), columns, 2 * depth)
            total = tl.dot(b_part, tl.trans(a_part), total)
    target = out + (tl.program_id(1) * m + row[None, :]) * n + column[:, None]
    inside = (row[None, :] < m) & (column[:, None] < n)
    tl.store(target, total * (alpha * _FP16_GAIN * _FP16_GAIN), inside)


@triton.jit
def _sum(
    parts: tl.tensor, out: tl.tensor, count: int, splits: tl.constexpr, size: tl.constexpr
) -> None:
    index = tl.program_id(0) * size + tl.arange(0, size)
    total = tl.zeros((size,), tl.float32)
    for split in tl.static_range(splits):
        total += tl.load(parts + split * count + index, index < count)
    tl.store(out + index, total, index < count)


@triton.jit
def _decode_all(
    codes: tl.tensor, scales: tl.tensor, out: tl.tensor, words: int, size: tl.constexpr
) -> None:
    word = tl.program_id(0).to(tl.int64) * size + tl.arange(0, size)[:, None]
    packed = tl.load(codes + word, word < words)
    factors = _factors(tl.load(scales + word // 2, word < words)).to(tl.float32)
    place = tl.arange(0, 8)[None, :]
    top = packed << (28 - 4 * place)
    values = (top & -0x80000000 | (top >> 6) & 0x01C00000).to(tl.float32, bitcast=True)
    tl.store(out + word * 8 + place, values * (factors * 2.0**110) * 2.0**9, word < words)
