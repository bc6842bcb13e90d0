"""A block-FP8 GEMM gives another answer when A is a slice of a wider matrix, and raises nothing.

python strided_rows.py vllm|sglang|flashinfer, on Hopper. It needs only that library.
"""

import importlib
import sys
from collections.abc import Callable

import torch

M, N, K = 128, 256, 512
KERNELS = {
    "vllm": ("vllm._custom_ops", "cutlass_scaled_mm"),
    "sglang": ("sgl_kernel", "fp8_blockwise_scaled_mm"),
    "flashinfer": ("flashinfer.gemm", "fp8_blockscale_gemm_sm90"),
}


def product(library: str, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a_scales = torch.ones(K // 128, M, device="cuda").T
    b_scales = torch.ones(N // 128, K // 128, device="cuda")
    module, name = KERNELS[library]
    gemm: Callable[..., torch.Tensor] = getattr(importlib.import_module(module), name)
    if library == "flashinfer":
        return gemm(a, b, a_scales, b_scales, out_dtype=torch.bfloat16)
    return gemm(a, b.T, a_scales, b_scales.T, torch.bfloat16)


def signs(rows: int, columns: int) -> torch.Tensor:
    return torch.randint(-1, 2, (rows, columns), device="cuda").to(torch.float8_e4m3fn)


torch.manual_seed(0)
view, weight = signs(M, 2 * K)[:, :K], signs(N, K)
for name, values in (("contiguous", view.contiguous()), ("a slice", view)):
    wrong = product(sys.argv[1], values, weight) != view.float() @ weight.float().T
    print(f"{name}: {int(wrong.sum())} of {M * N} values are wrong")
