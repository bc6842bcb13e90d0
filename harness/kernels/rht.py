"""The NVFP4 training cast: one pass for both amaxes, and one for both outputs."""

import operator

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowbench.harness.formats.hadamard import SIGNS
from narrowbench.harness.formats.layouts import round_up
from narrowbench.harness.kernels import nvfp4, packed, tiles
from narrowbench.harness.kernels.launch import KernelTile, on_device_of, require_castable
from narrowbench.harness.kernels.nvfp4 import SIZE
from narrowbench.harness.kernels.rounding import is_finite, largest_of, random_word

AMAX_TILE, CAST_TILE = KernelTile(32, 256, 4), KernelTile(64, 128, 4, group=2, span=16)
# Left alone, the compiler takes 148, and a quarter fewer warps fit.
_REGISTERS = 128
_NEGATED = tl.constexpr(sum(1 << index for index, sign in enumerate(SIGNS) if sign < 0))


def cast_nvfp4_rht(x: Tensor, *, seed: int | None = None) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Quantise a BF16 matrix to NVFP4, and also its transpose after a random Hadamard transform.

    Give codes, swizzled scales and amax, of x and then of RHT(x transposed). With a `seed`,
    rounding is stochastic.
    """
    m, k = require_castable(x, SIZE.value, SIZE.value)
    if x.dtype != torch.bfloat16:
        raise TypeError(f"x must be BF16, not {x.dtype}")
    if seed is not None and not 0 <= operator.index(seed) < 2**31:
        raise ValueError(f"seed must be from 0 to 2^31 - 1, not {seed}")
    amaxes = x.new_zeros(2, dtype=torch.int32)
    outputs = nvfp4.empty_nvfp4(x, m, k), nvfp4.empty_nvfp4(x, k, m)
    arguments = x, amaxes, *outputs[0], *outputs[1], m, k, int(seed or 0), seed is not None
    with on_device_of(x):
        _find_amaxes[AMAX_TILE.grid(m, k)](x, amaxes, m, k, **AMAX_TILE.options)
        _cast[CAST_TILE.grid(round_up(m, 128), round_up(k, 128))](
            *arguments, maxnreg=_REGISTERS, **CAST_TILE.options
        )
    return [
        (data, scales.view(torch.float8_e4m3fn), amax)
        for (data, scales), amax in zip(outputs, amaxes.view(torch.float32), strict=True)
    ]


@triton.jit
def _transformed(slices: tl.tuple) -> tl.tuple:
    """Give a run in BF16. Each thread holds whole blocks, so the butterflies are additions."""
    values = ()
    for place in tl.static_range(SIZE):
        values += (packed.widen(slices[place], False) * (-0.25 if _NEGATED >> place & 1 else 0.25),)
    for stage in tl.static_range(4):
        mixed = ()
        for place in tl.static_range(SIZE):
            own, other = values[place], values[place ^ (1 << stage)]
            mixed += (other - own if place >> stage & 1 else own + other,)
        values = mixed
    run = ()
    for place in tl.static_range(0, SIZE, 2):
        run += (packed.bf16_pair(values[place], values[place + 1]),)
    return run


@triton.jit
def _find_amaxes(
    x: tl.tensor,
    amaxes: tl.tensor,
    m: int,
    k: int,
    rows: tl.constexpr,
    columns: tl.constexpr,
    group: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """Find the amax of x, and of its transform. Blocks that hold NaN or infinity are left out."""
    top, left = tiles.corner(tl.program_id(0), k, rows, columns, group)
    slices = tiles.load_down_columns(x, top, left, m, k, rows, columns, SIZE)
    runs = tiles.as_run(slices), _transformed(slices)
    for which in tl.static_range(2):
        largest = largest_of(runs[which], False)
        tl.atomic_max(
            amaxes + which, tl.max(tl.where(is_finite(largest), largest, 0)), sem="relaxed"
        )


@triton.jit
def _global_scale(amax: tl.tensor) -> tl.tensor:
    g = tl.where(amax > 0, tl.minimum(tl.div_rn(2688.0, packed.float_of(amax)), 2.0**117), 1.0)
    return nvfp4.settle_ties(g, False)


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
    span: tl.constexpr,
) -> None:
    # Backwards, since L2 still holds what the first pass read last.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    top, left = tiles.corner(program, tl.cdiv(k, 128) * 128, rows, columns, group)
    slices = tiles.load_down_columns(x, top, left, m, k, rows, columns, SIZE)
    along = tiles.load_along_rows(x, top, left, m, k, rows, columns, span)
    row_amax, column_amax = tl.load(amaxes), tl.load(amaxes + 1)
    row_g, column_g = _global_scale(row_amax), _global_scale(column_amax)

    key = random_word(random_word(seed) + program) if stochastic else None
    nvfp4.cast_rows(along, row_g, row_data, row_scales, top, left, m, k, rows, columns, False, key)

    row, column = SIZE * tl.arange(0, rows // SIZE)[:, None], tl.arange(0, columns)[None, :]
    keys = key + ((columns + column) * rows + row) // 4 if stochastic else None
    down = _transformed(slices)
    words, scale = nvfp4.encode(down, largest_of(down, False), column_g, False, keys)
    tiles.store_down_columns(column_data, words, top, left, m, k, SIZE)
    nvfp4.store_swizzled(column_scales, scale, left, top, column, row, k, m)
