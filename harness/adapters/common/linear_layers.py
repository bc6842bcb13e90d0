"""Linear layers, for the kernels that vLLM and SGLang reach only through one."""

from typing import Any

import torch

from narrowbench.harness.adapters import Needs
from narrowbench.harness.operations.fp8_gemm import Fp8LinearInputs
from narrowbench.harness.operations.nvfp4_gemm import W4A16Inputs


def marlin_layer(inputs: W4A16Inputs) -> Any:
    """Make a layer as loaded from a checkpoint.

    It has linear scales, and the global scale that decodes.
    """
    b, layer = inputs.b, torch.nn.Module()
    attributes = {
        "weight": b.data,
        "weight_scale": b.scales,
        "weight_global_scale": (1 / b.global_scale).reshape(1),
        "output_size_per_partition": len(b.data),
        "input_size_per_partition": b.columns,
        "params_dtype": inputs.a.dtype,
        "workspace": None,  # Newer vLLM keeps its own.
    }
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def marlin_arguments(inputs: W4A16Inputs, layer: Any) -> tuple[Any, ...]:
    weights = layer.weight, layer.weight_scale, layer.weight_global_scale
    return inputs.a, *weights, layer.workspace, len(inputs.b.data), inputs.b.columns


def fits_marlin(inputs: W4A16Inputs) -> bool:
    """Tell whether Marlin's smallest tiles, 64 x 128 or 128 x 64, divide the weight."""
    n, k = len(inputs.b.data), inputs.b.columns
    return n % 64 == k % 64 == 0 and 0 in (n % 128, k % 128)


# With no FP8 tensor cores, a server leaves an FP8 checkpoint's activations in 16 bits.
FP8_ON_AMPERE = Needs(
    min_capability=(8, 0),
    max_capability=(8, 7),
    multiples={"n": 64, "k": 128},
    values={"format": ["fp8-channel", "fp8-tensor"]},
)


def fp8_layer(inputs: Fp8LinearInputs) -> Any:
    """Make an FP8 layer as loaded from a checkpoint.

    It holds copies, since loaders requantise in place.
    """
    layer: Any = torch.nn.Module()
    layer.weight = torch.nn.Parameter(inputs.b.data.clone(), requires_grad=False)
    layer.weight_scale_inv = torch.nn.Parameter(inputs.b.scales.clone(), requires_grad=False)
    layer.weight_block_size, layer.orig_dtype = list(inputs.b.block), inputs.a.dtype
    layer.output_size_per_partition, layer.input_size_per_partition = layer.weight.shape
    layer.output_partition_sizes, layer.has_bias = [len(layer.weight)], False
    layer.params_dtype = inputs.a.dtype
    return layer
