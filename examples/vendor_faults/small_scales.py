"""Marlin does not read an NVFP4 block scale under 2^-6, which is where E4M3's subnormals begin.

python small_scales.py vllm|sglang, on Hopper. It needs only that library.
Every weight's code is 1. Row 0 has the largest scale, as some row of any checkpoint does.
"""

import importlib
import sys

import torch
from torch.nn import Parameter

N = K = 256
TWO_ONES = 0x22  # In E2M1.
SCALES = 448, 2.0**-5, 2.0**-6, 2.0**-7, 2.0**-9
MODULE, PREPARE = {
    "vllm": ("vllm.model_executor.layers.quantization.utils", "prepare_fp4_layer_for_marlin"),
    "sglang": ("sglang.srt.layers.quantization", "prepare_nvfp4_layer_for_marlin"),
}[sys.argv[1]]
marlin = importlib.import_module(f"{MODULE}.marlin_utils_fp4")

scales = torch.ones(N, K // 16)
scales[: len(SCALES)] = torch.tensor(SCALES)[:, None]
tensors = {
    "weight": torch.full((N, K // 2), TWO_ONES, dtype=torch.uint8),
    "weight_scale": scales.to(torch.float8_e4m3fn),
    "weight_global_scale": torch.ones(1),
}
layer = torch.nn.ParameterDict({k: Parameter(x, requires_grad=False) for k, x in tensors.items()})
vars(layer.cuda()).update(
    output_size_per_partition=N, input_size_per_partition=K, params_dtype=torch.bfloat16
)
getattr(marlin, PREPARE)(layer)

a = torch.ones(1, K, dtype=torch.bfloat16, device="cuda")
weights = (getattr(layer, name) for name in tensors)
found = marlin.apply_fp4_marlin_linear(a, *weights, getattr(layer, "workspace", None), N, K)
for row, scale in enumerate(SCALES):
    print(f"with a scale of {scale:g}, a sum of {K * scale:g} comes out as {found[0, row]:g}")
