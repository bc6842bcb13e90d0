"""vLLM's SiLU kernels give another answer for a slice of a wider matrix, and raise nothing.

python strided_silu.py, on a GPU with FP8. It needs only vLLM.
"""

import importlib

import torch

M, K = 128, 512
importlib.import_module("vllm._custom_ops")
fp8_utils = importlib.import_module("vllm.model_executor.layers.quantization.utils.fp8_utils")


def cuda(x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(M, K)
    torch.ops._C.silu_and_mul(out, x)
    return out


def triton(x: torch.Tensor) -> torch.Tensor:
    codes: torch.Tensor = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(x)[0]
    return codes.float()


torch.manual_seed(0)
view = torch.randn(M, 4 * K, device="cuda", dtype=torch.bfloat16)[:, : 2 * K]
for kernel in (cuda, triton):
    differ = kernel(view) != kernel(view.contiguous())
    print(f"{kernel.__name__}: {int(differ.sum())} of {M * K} values differ for a slice")
