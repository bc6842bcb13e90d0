from collections.abc import Callable

import torch
from torch import Tensor

import narrowbench


@narrowbench.kernel("fp8-linear", "planted/torch")
def kernel(a: Tensor, b: Tensor, b_scales: Tensor) -> Callable[[], Tensor]:
    block_row = torch.arange(len(b), device=a.device) // 128

    def run() -> Tensor:
        total = a.new_zeros(len(a), len(b), dtype=torch.float32)
        for block in range((a.shape[1] + 127) // 128):
            depth = slice(block * 128, (block + 1) * 128)
            values = a[:, depth].to(torch.float32)
            scale = values.abs().amax(1, keepdim=True).clamp_min(1e-10) / 448.0
            codes = (values / scale).clamp(-448.0, 448.0).to(torch.float8_e4m3fn)
            part = codes.float() @ b[:, depth].float().T
            total.copy_(total + part * scale * b_scales[block_row, block])
        return total.to(torch.bfloat16)

    return run
