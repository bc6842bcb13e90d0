from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

import narrowbench


@triton.jit
def _cast(x: tl.tensor, data: tl.tensor, scales: tl.tensor, m: int, k: int, pitch: int) -> None:
    block = tl.program_id(1)
    row = tl.program_id(0) * 16 + tl.arange(0, 16)
    column = block * 128 + tl.arange(0, 128)
    inside = row[:, None] < m
    values = tl.load(x + row[:, None] * pitch + column, mask=inside).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448.0
    codes = (values / scale[:, None]).to(tl.float8e4nv, fp_downcast_rounding="rtne")
    tl.store(data + row[:, None] * k + column, codes, mask=inside)
    tl.store(scales + block * m + row, scale, mask=row < m)


@narrowbench.kernel("fp8-quant", "planted/triton")
def kernel(x: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    m, k = x.shape

    def run() -> tuple[Tensor, Tensor]:
        data = x.new_empty(m, k, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(k // 128, m, dtype=torch.float32)
        _cast[(m + 15) // 16, k // 128](x, data, scales, m, k, x.stride(0))
        return data, scales.T

    return run
