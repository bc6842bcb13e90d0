"""SGLang's NVFP4 Marlin misreads block scales under 2^-6, which E4M3 holds as subnormals.

python marlin_small_scales.py, on Hopper. It needs only SGLang.
"""

import importlib
from types import SimpleNamespace

import torch

N = K = 128
TWO_ONES = 0x22  # Two E2M1 codes of 1.0.
marlin = importlib.import_module("sglang.srt.layers.quantization.marlin_utils_fp4")

for dtype in (torch.bfloat16, torch.float16):
    for scale in (2.0**-6, 2.0**-7, 2.0**-9):
        layer = SimpleNamespace(
            weight=torch.full((N, K // 2), TWO_ONES, dtype=torch.uint8, device="cuda"),
            weight_scale=torch.full((N, K // 16), scale, device="cuda").to(torch.float8_e4m3fn),
            weight_global_scale=torch.ones(1, device="cuda"),
            output_size_per_partition=N,
            input_size_per_partition=K,
            params_dtype=dtype,
        )
        marlin.prepare_nvfp4_layer_for_marlin(layer)
        weights = layer.weight, layer.weight_scale, layer.weight_global_scale
        ones = torch.ones(1, K, dtype=dtype, device="cuda")
        out = marlin.apply_fp4_marlin_linear(ones, *weights, layer.workspace, N, K)
        print(f"{dtype}, scale {scale}: {float(out[0, 0])}, and should be {K * scale}")
