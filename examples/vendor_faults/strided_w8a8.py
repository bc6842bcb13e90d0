"""SGLang's W8A8 GEMMs give another answer when A is a slice of a wider matrix, and raise nothing.

python strided_w8a8.py, on Hopper. It needs only sglang-kernel.
"""

import importlib

import torch

M, N, K = 128, 256, 512
sgl_kernel = importlib.import_module("sgl_kernel")
a_scales, b_scales = torch.ones(M, 1, device="cuda"), torch.ones(N, 1, device="cuda")

torch.manual_seed(0)
for name, dtype in (("fp8_scaled_mm", torch.float8_e4m3fn), ("int8_scaled_mm", torch.int8)):
    view = torch.randint(-1, 2, (M, 2 * K), device="cuda").to(dtype)[:, :K]
    weight = torch.randint(-1, 2, (N, K), device="cuda").to(dtype)
    for layout, a in (("contiguous", view.contiguous()), ("a slice", view)):
        found = getattr(sgl_kernel, name)(a, weight.T, a_scales, b_scales, torch.bfloat16)
        wrong = found != view.float() @ weight.float().T
        print(f"{name}, {layout}: {int(wrong.sum())} of {M * N} values are wrong")
