"""vLLM's fused casts give no block a scale under 1 / (448 x 512), so small blocks lose codes.

python scale_floor.py, on a GPU with FP8. It needs only vLLM.
A block's largest value should get the largest code, 448.
"""

import importlib

import torch
from torch import Tensor

K = 128
FP8 = torch.float8_e4m3fn
ops = importlib.import_module("vllm._custom_ops")
ones = torch.ones(1, K, dtype=torch.bfloat16, device="cuda")


def silu(value: float) -> Tensor:
    gate = 32 * ones  # Its SiLU is 32.
    codes: Tensor = ops.silu_and_mul_per_block_quant(
        torch.cat([gate, value / gate], dim=1), K, FP8
    )[0]
    return codes


def rms_norm(value: float) -> Tensor:
    codes: Tensor = ops.rms_norm_per_block_quant(ones, value * ones[0], 1e-6, FP8, [1, K])[0]
    return codes


for cast in (silu, rms_norm):
    for exponent in (0, -9, -12, -20, -30):
        code = float(cast(2.0**exponent).float().max())
        print(f"{cast.__name__}: a block of 2^{exponent} gets the code {code:g}")
