from collections.abc import Callable

import torch
from torch import Tensor

import narrowbench


def _decoded(b: Tensor, b_scales: Tensor) -> Tensor:
    codes = torch.stack([b % 16, b // 16], 2).flatten(1).int()
    exponent, mantissa = codes % 8 // 2, codes % 2
    normal = (1.0 + mantissa * 0.5) * torch.exp2(exponent - 1)
    sizes = torch.where(exponent > 0, normal, mantissa * 0.5)
    block = torch.arange(codes.shape[1], device=b.device) // 16
    return torch.where(codes < 8, sizes, -sizes) * b_scales.float()[:, block]


@narrowbench.kernel("nvfp4-w4a16-gemm", "planted/torch")
def kernel(a: Tensor, b: Tensor, b_scales: Tensor, alpha: float) -> Callable[[], Tensor]:
    def run() -> Tensor:
        weights = _decoded(b, b_scales)
        total = a.new_zeros(len(a), len(b), dtype=torch.float32)
        for start in range(0, a.shape[1], 256):
            left, right = a[:, start : start + 256], weights[:, start : start + 256]
            total.copy_(total + left.to(torch.float32).float() @ right.T)
        return (total * alpha).to(a.dtype)

    return run
