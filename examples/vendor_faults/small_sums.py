"""SGLang's Marlin turns small NVFP4 x BF16 sums into 0.

python small_sums.py, on Hopper. It needs only SGLang.
The kernel rounds a sum to BF16 while it is still 2^119 times too small, and scales it after that.
"""

import importlib
from types import SimpleNamespace

import torch

N = K = 256
TWO_ONES = 0x22  # In E2M1.
marlin = importlib.import_module("sglang.srt.layers.quantization.marlin_utils_fp4")
layer = SimpleNamespace(
    weight=torch.full((N, K // 2), TWO_ONES, dtype=torch.uint8, device="cuda"),
    weight_scale=torch.ones(N, K // 16, device="cuda").to(torch.float8_e4m3fn),
    weight_global_scale=torch.ones(1, device="cuda"),
    output_size_per_partition=N,
    input_size_per_partition=K,
    params_dtype=torch.bfloat16,
)
marlin.prepare_nvfp4_layer_for_marlin(layer)
weights = layer.weight, layer.weight_scale, layer.weight_global_scale

for exponent in (0, -7, -10, -13, -16):
    expected = 2.0**exponent * 151 / 128  # All eight of BF16's bits.
    a = torch.full((1, K), expected / K, dtype=torch.bfloat16, device="cuda")
    found = marlin.apply_fp4_marlin_linear(a, *weights, layer.workspace, N, K)
    print(f"a sum of {expected:.3g} comes out as {found[0, 0]:.3g}")
