"""FP8 quantisation in Triton.

narrowbench run torch --suite fp8-quant --kernel examples/triton_kernel
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

import narrowbench

from .scaling import scale_rows, to_e4m3

BLOCK = 128


@triton.jit
def cast(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    m: int,
    k: int,
    pitch: int,
    rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)
    column = tl.program_id(1) * block + tl.arange(0, block)
    inside = row < m
    values = tl.load(x + row[:, None] * pitch + column, inside[:, None], 0.0)
    scaled, scale = scale_rows(values.to(tl.float32))
    tl.store(codes + row[:, None] * k + column, to_e4m3(scaled), inside[:, None])
    tl.store(scales + tl.program_id(1) * m + row, scale, inside)


@narrowbench.kernel("fp8-quant", "mine/triton", multiples={"k": 128})
def quantise(x: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    (m, k), rows = x.shape, 16

    def run() -> tuple[Tensor, Tensor]:
        codes = x.new_empty(m, k, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(k // BLOCK, m, dtype=torch.float32)
        cast[triton.cdiv(m, rows), k // BLOCK](x, codes, scales, m, k, x.stride(0), rows, BLOCK)
        return codes, scales.T  # The scales are column-major.

    return run
