"""The NVFP4 training cast: one pass for both amaxes, and one for both outputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from harness.formats.hadamard import SIGNS
from harness.formats.layouts import round_up
from harness.kernels import nvfp4, tiles
from harness.kernels.launch import Tile, require_castable
from harness.kernels.nvfp4 import SIZE
from harness.kernels.rounding import (
    bits_of,
    e2m1_pair,
    float_of,
    is_finite,
    noise_from,
    random_word,
)

AMAX_TILE, CAST_TILE = Tile(64, 256, 4), Tile(64, 64, 4, group=2)
_NEGATED = tl.constexpr(sum(1 << index for index, sign in enumerate(SIGNS) if sign < 0))


def cast_rht(x: Tensor, seed: int | None) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Give codes, swizzled scales and amax, of x and then of RHT(x transposed).

    With a `seed`, rounding is stochastic.
    """
    m, k = require_castable(x, SIZE.value, SIZE.value)
    if x.dtype != torch.bfloat16:
        raise TypeError(f"x must be BF16, not {x.dtype}")
    amaxes = x.new_zeros(2, dtype=torch.int32)
    _find_amaxes[AMAX_TILE.grid(m, k)](x, amaxes, m, k, **AMAX_TILE.options)
    outputs = nvfp4.empty_nvfp4(x, m, k), nvfp4.empty_nvfp4(x, k, m)
    _cast[CAST_TILE.grid(round_up(m, 128), round_up(k, 128))](
        x, amaxes, *outputs[0], *outputs[1], m, k, seed or 0, seed is not None, **CAST_TILE.options
    )
    return [
        (data, scales.view(torch.float8_e4m3fn), amax)
        for (data, scales), amax in zip(outputs, amaxes.view(torch.float32), strict=True)
    ]


@triton.jit
def _transformed(slices: tl.tuple) -> tl.tuple:
    """Each thread holds whole blocks, so the butterflies are plain additions."""
    values = ()
    for place in tl.static_range(SIZE):
        values += (slices[place] * (-0.25 if _NEGATED >> place & 1 else 0.25),)
    for stage in tl.static_range(4):
        mixed = ()
        for place in tl.static_range(SIZE):
            own, other = values[place], values[place ^ (1 << stage)]
            mixed += (other - own if place >> stage & 1 else own + other,)
        values = mixed
    return values


@triton.jit
def _as_bf16(bits: tl.tensor) -> tl.tensor:
    return bits + 0x7FFF + (bits >> 16 & 1) & -0x10000


@triton.jit
def _find_amaxes(
    x: tl.tensor,
    amaxes: tl.tensor,
    m: int,
    k: int,
    rows: tl.constexpr,
    columns: tl.constexpr,
    group: tl.constexpr,
) -> None:
    """Blocks that hold NaN or infinity are left out."""
    top, left = tiles.corner(k, rows, columns, group)
    slices = tiles.load_down_columns(x, top, left, m, k, rows, columns, SIZE, False)
    plain, rotated = tiles.largest_of(slices), tiles.largest_of(_transformed(slices))
    plain = tl.max(tl.where(is_finite(plain), plain, 0))
    rotated = tl.max(tl.where(is_finite(rotated), rotated, 0))
    tl.atomic_max(amaxes, plain, sem="relaxed")
    tl.atomic_max(amaxes + 1, _as_bf16(rotated), sem="relaxed")


@triton.jit
def _global_scale(amax: tl.tensor) -> tl.tensor:
    return tl.where(amax > 0, tl.minimum(tl.div_rn(2688.0, float_of(amax)), 2.0**117), 1.0)


@triton.jit(do_not_specialize=["seed"])
def _cast(
    x: tl.tensor,
    amaxes: tl.tensor,
    row_data: tl.tensor,
    row_scales: tl.tensor,
    column_data: tl.tensor,
    column_scales: tl.tensor,
    m: int,
    k: int,
    seed: int,
    stochastic: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    group: tl.constexpr,
) -> None:
    top, left = tiles.corner(tl.cdiv(k, 128) * 128, rows, columns, group)
    key = random_word(random_word(seed) + tl.program_id(0)) if stochastic else None
    slices = _transformed(tiles.load_down_columns(x, top, left, m, k, rows, columns, SIZE, False))
    largest = tiles.largest_of(slices)
    largest = tl.where(is_finite(largest), _as_bf16(largest), largest)
    g = nvfp4.settle_ties(_global_scale(tl.load(amaxes + 1)), False)
    scale, factor = nvfp4.block_scale(largest, g)

    block, column = tl.arange(0, rows // SIZE)[:, None], tl.arange(0, columns)[None, :]
    pairs = ()
    for place in tl.static_range(0, SIZE, 2):
        even, odd = slices[place], slices[place + 1]
        if stochastic:
            # The rows use the counters below rows * columns.
            word = random_word(key + ((rows + block * SIZE + place // 4) * columns + column))
            noises = noise_from(word, place % 4), noise_from(word, place % 4 + 1)
            pairs += (e2m1_pair(even, odd, factor, None, noises[0], noises[1]),)
        else:
            even, odd = float_of(_as_bf16(bits_of(even))), float_of(_as_bf16(bits_of(odd)))
            pairs += (e2m1_pair(even, odd, factor),)
    tiles.store_down_columns(column_data, pairs, top, left, m, k, 4)
    nvfp4.store_swizzled(column_scales, scale, left + column, top // SIZE + block, k, m)

    g = _global_scale(tl.load(amaxes))
    nvfp4.cast_rows(x, g, row_data, row_scales, top, left, m, k, rows, columns, False, key)
