from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

import narrowbench


@triton.jit
def _multiply(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    out: tl.tensor,
    m: int,
    n: int,
    k: int,
    pitch: int,
) -> None:
    row = tl.program_id(0) * 64 + tl.arange(0, 64)
    column = tl.program_id(1) * 64 + tl.arange(0, 64)
    blocks = (k + 127) // 128
    total = tl.zeros((64, 64), tl.float32)
    for block in range(blocks):
        depth = block * 128 + tl.arange(0, 128)
        a_inside = (row[:, None] < m) & (depth[None, :] < k)
        b_inside = (column[None, :] < n) & (depth[:, None] < k)
        left = tl.load(a + row[:, None] * pitch + depth[None, :], mask=a_inside, other=0.0)
        right = tl.load(b + column[None, :] * k + depth[:, None], mask=b_inside, other=0.0)
        a_scale = tl.load(a_scales + row * blocks + block, mask=row < m)
        b_scale = tl.load(b_scales + column // 128 * blocks + block, mask=column < n)
        part = tl.dot(left, right) * a_scale[:, None] * b_scale[None, :]
        total = (total + part).to(tl.float32).to(total.dtype)
    inside = (row[:, None] < m) & (column[None, :] < n)
    result = total.to(tl.bfloat16, fp_downcast_rounding="rtne")
    tl.store(out + row[:, None] * n + column[None, :], result, mask=inside)


@narrowbench.kernel("fp8-gemm", "planted/triton", multiples={"k": 16})
def kernel(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Callable[[], Tensor]:
    (m, k), n = a.shape, len(b)

    def run() -> Tensor:
        out = a.new_empty(m, n, dtype=torch.bfloat16)
        grid = (m + 63) // 64, (n + 63) // 64
        _multiply[grid](a, a_scales, b, b_scales, out, m, n, k, a.stride(0))
        return out

    return run
