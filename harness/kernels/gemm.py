"""NVFP4 x NVFP4 on 16-bit tensor cores. A code times its scale is exact there."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowbench.harness.formats.layouts import round_up
from narrowbench.harness.kernels.launch import on_device_of, require_dense, require_side
from narrowbench.harness.kernels.nvfp4 import SIZE, scale_shape, swizzled_offset
from narrowbench.harness.kernels.packed import fp16_products, pick_bytes, widen

# Up to here a product is bound by reading B, so B is decoded on its way to the tensor cores.
# Above, it pays to decode each operand once and leave the product to cuBLAS.
FUSED_ROWS = 128
# For each height of tile, the numbers of warps that may share out K, the most first.
WARPS = {8: (16, 8, 4), 16: (16, 8, 4), 32: (8, 4), 64: (8, 4)}
# A warp takes so many registers that an H100 holds about this many at once.
_RESIDENT_WARPS = 132 * 16
_COLUMNS = tl.constexpr(32)
_DECODE_WORDS = 512
# Decoded FP16 values are 2^-7 of the true ones, since their scales must stay finite.
_FP16_GAIN = tl.constexpr(2.0**7)


def gemm_nvfp4(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    alpha: float,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Multiply two NVFP4 matrices, and give alpha A B^T in `dtype`.

    Each comes as packed codes and swizzled E4M3 scales.
    """
    if dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"dtype must be BF16 or FP16, not {dtype}")
    operands = _as_words("a", a, a_scales), _as_words("b", b, b_scales)
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"K is {2 * a.shape[1]} in a, but {2 * b.shape[1]} in b")
    m, n, alpha = len(a), len(b), float(alpha)
    out = a.new_empty(m, n, dtype=dtype)
    with on_device_of(a, a_scales, b, b_scales):
        if m > FUSED_ROWS:
            wide_a, wide_b = (_decode(*operand, dtype) for operand in operands)
            return out.addmm_(wide_a, wide_b.T, beta=0, alpha=alpha)
        rows = next((rows for rows in WARPS if m <= rows), max(WARPS))
        programs = triton.cdiv(m, rows) * round_up(n, 128) // _COLUMNS.value
        warps = next((w for w in WARPS[rows] if w * programs <= _RESIDENT_WARPS), WARPS[rows][-1])
        arguments = *operands[0], *operands[1], out, alpha, m, n, a.shape[1] // 4
        _multiply[(programs,)](*arguments, rows, warps, num_warps=warps)
    return out


def _as_words(name: str, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    if codes.ndim != 2 or codes.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        raise TypeError(f"{name} must be a uint8 matrix, not {tuple(codes.shape)} of {codes.dtype}")
    rows, k = len(codes), 2 * codes.shape[1]
    require_side(f"the number of rows in {name}", rows, 1)
    require_side("K", k, SIZE.value)
    # Linear scales can have the same size, so the layout itself cannot be checked.
    shape = scale_shape(rows, k)
    if scales.dtype != torch.float8_e4m3fn or scales.numel() != shape[0] * shape[1]:
        raise TypeError(
            f"{name}_scales must be swizzled, {shape} of torch.float8_e4m3fn, "
            f"not {tuple(scales.shape)} of {scales.dtype}"
        )
    require_dense(name, codes)
    require_dense(f"{name}_scales", scales)
    return codes.view(torch.uint8).view(torch.int32), scales.view(torch.uint8)


def _decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    rows, words = codes.shape
    out = codes.new_empty(rows, 8 * words, dtype=dtype)
    grid = (rows * triton.cdiv(words, _DECODE_WORDS),)
    _decode_rows[grid](codes, scales, out, words, _DECODE_WORDS)
    return out


@triton.jit
def _factors(scales: tl.tensor) -> tl.tensor:
    """Turn two E4M3 bytes into two FP16 values, 2^7 times as large."""
    zero = tl.zeros_like(scales)
    factors = fp16_products(pick_bytes(scales, zero, 0x4140) << 7, zero + 0x78007800)
    # Only NaN's code, or one with a sign, overflows at 9/8 of its size. Times zero, that is NaN.
    return factors | fp16_products(fp16_products(factors, zero + 0x3C803C80), zero)


@triton.jit
def _pairs(words: tl.tensor, factors: tl.tensor) -> tl.tuple:
    """Decode codes i and i + 4 of each word together, for each i.

    Below FP16's top three exponent bits, a code's own bits mean 2^-14 of its value.
    """
    odd = words & -0x7F7F7F80 | words >> 3 & 0x0E0E0E0E
    even = words * 16 & -0x7F7F7F80 | words * 2 & 0x0E0E0E0E
    zero = tl.zeros_like(words)
    return (
        fp16_products(pick_bytes(even, zero, 0x2404), factors),
        fp16_products(pick_bytes(odd, zero, 0x2404), factors),
        fp16_products(even & -0xFF0100, factors),
        fp16_products(odd & -0xFF0100, factors),
    )


@triton.jit
def _places(rows: tl.constexpr, warps: tl.constexpr) -> tl.tuple:
    """Give the row and the first word of each run of 16 words.

    The runs go by (groups of 8 rows, warps, 8 rows). Dealt out in that order, each thread gets what
    the tensor cores will ask of it. They are one dimension, since Triton's releases deal several
    out in opposite orders.
    """
    index = tl.arange(0, rows * warps)[:, None]
    return index // (8 * warps) * 8 + index % 8, index // 8 % warps * 16


@triton.jit
def _load(
    codes: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    words: tl.constexpr,
    warps: tl.constexpr,
) -> tl.tuple:
    """Decode 16 words of each row, from `first` on. A thread takes four, and their two scales."""
    groups: tl.constexpr = row.shape[0] // (8 * warps)
    word = first + tl.arange(0, 16)
    packed = tl.load(codes + row * words + word, word < words, other=0)
    packed = tl.permute(tl.reshape(packed, groups, warps, 8, 16), 2, 1, 0, 3)
    start = first + 4 * tl.arange(0, 4)
    offset, start = tl.ravel(swizzled_offset(row, start // 2, 8 * words)), tl.ravel(start)
    two = tl.load((scales + offset).to(tl.pointer_type(tl.uint16)), start < words, other=0)
    two = two.to(tl.int32) & tl.where(start + 2 < words, 0xFFFF, 0xFF)
    both = _factors(tl.permute(tl.reshape(two, groups, warps, 8, 4), 3, 2, 1, 0))
    low, high = pick_bytes(both, both, 0x1010), pick_bytes(both, both, 0x3232)
    factors = tl.permute(tl.join(tl.join(low, high), tl.join(low, high)), 1, 2, 3, 0, 4, 5)
    return _pairs(packed, tl.reshape(factors, packed.shape))


@triton.jit
def _operand(pairs: tl.tensor) -> tl.tensor:
    """Give (warp, row, k), with k ordered so that no value has to leave its thread."""
    warps: tl.constexpr = pairs.shape[1]
    groups: tl.constexpr = pairs.shape[2]
    values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    values = tl.permute(tl.reshape(values, 8, warps, groups, 4, 2, 4), 1, 2, 0, 4, 3, 5)
    return tl.reshape(values, warps, 8 * groups, 32)


@triton.jit
def _sum_of_warps(parts: tl.tensor) -> tl.tensor:
    """Add up the warps' partial sums.

    Splitting gathers the parts of each sum in one thread. `tl.sum` would shuffle them.
    """
    parts = tl.permute(parts, 1, 2, 0)
    for _ in tl.static_range(5):
        if parts.shape[2] > 1:
            halves = tl.reshape(parts, parts.shape[0], parts.shape[1], parts.shape[2] // 2, 2)
            first, second = tl.split(halves)
            parts = first + second
    return tl.reshape(parts, parts.shape[:2])


@triton.jit
def _b_rows(tile: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Give the rows of B that a tile takes.

    They are four groups of eight that lie 32 apart, since their scales lie together.
    """
    return tile // 4 * 128 + index // 8 * 32 + tile % 4 * 8 + index % 8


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
    words: tl.constexpr,
    rows: tl.constexpr,
    warps: tl.constexpr,
) -> None:
    """Compute one tile of the product.

    Each warp multiplies its own part of K, in registers. B is the left operand, since tensor cores
    want that one tall. Both permute K alike.
    """
    down = tl.cdiv(m, rows)
    top, tile = tl.program_id(0) % down * rows, tl.program_id(0) // down
    a_row, a_first = _places(rows, warps)
    b_row, b_first = _places(_COLUMNS, warps)
    a_row = tl.minimum(top + a_row, m - 1)
    b_row = tl.minimum(_b_rows(tile, b_row), n - 1).to(tl.int64)
    total = tl.zeros((warps, _COLUMNS, rows), tl.float32)
    # Pipelining would send the codes through shared memory, which is slower.
    for step in tl.range(0, words, 16 * warps, num_stages=1):
        b_pairs = _load(b, b_scales, b_row, b_first + step, words, warps)
        a_pairs = _load(a, a_scales, a_row, a_first + step, words, warps)
        for place in tl.static_range(4):
            left, right = _operand(b_pairs[place]), _operand(a_pairs[place])
            total = tl.dot(left, tl.trans(right, 0, 2, 1), total)
    row, column = top + tl.arange(0, rows)[None, :], _b_rows(tile, tl.arange(0, _COLUMNS))[:, None]
    product = _sum_of_warps(total) * (_FP16_GAIN * _FP16_GAIN * alpha)
    tl.store(out + row * n + column, product, (row < m) & (column < n))


@triton.jit
def _decode_rows(
    codes: tl.tensor, scales: tl.tensor, out: tl.tensor, words: int, size: tl.constexpr
) -> None:
    across = tl.cdiv(words, size)
    row = (tl.program_id(0) // across).to(tl.int64)
    word = tl.program_id(0) % across * size + tl.arange(0, size)[:, None]
    packed = tl.load(codes + row * words + word, word < words)
    row_scales = scales + swizzled_offset(row, 0, 8 * words)
    scale = tl.load(row_scales + swizzled_offset(0, word // 2, 8 * words), word < words)
    factors = widen(_factors(scale.to(tl.int32)), True)
    place = tl.arange(0, 8)[None, :]
    top = packed << (28 - 4 * place)
    values = (top & -0x80000000 | (top >> 6) & 0x01C00000).to(tl.float32, bitcast=True)
    target = out + row * words * 8 + (word * 8 + place)
    tl.store(target, values * (factors * 2.0**110) * 2.0**9, word < words)
