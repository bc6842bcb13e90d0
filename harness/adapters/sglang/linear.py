"""SGLang's dense layers: FP8 under each value of --fp8-gemm-backend, and Marlin's."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.adapters import (
    BackendOptions,
    Needs,
    Prepared,
    version_of,
)
from narrowbench.harness.adapters.common import (
    layer_building,
    layouts,
    linear_layers,
    weight_loading,
)
from narrowbench.harness.adapters.sglang import startup
from narrowbench.harness.formats.weights import Weights
from narrowbench.harness.operations.fp8_gemm import Fp8LinearInputs
from narrowbench.harness.operations.weight_gemms import Int4Inputs, W8A16Inputs

SLOW_IMPORTS = ("sglang.srt.layers.quantization.fp8_utils", "sglang.srt.layers.linear")


def fp8_block(backend: BackendOptions, inputs: Fp8LinearInputs) -> Prepared:
    if backend.is_default:  # It needs no start, so older releases have it too.
        from sglang.srt.layers.quantization import fp8_utils

        return _linear(fp8_utils.dispatch_w8a8_block_fp8_linear(), inputs)
    with startup.started(inputs.a, fp8_gemm_runner_backend=backend.value):
        from sglang.srt.layers.quantization import fp8_utils

        try:
            linear = fp8_utils.dispatch_w8a8_block_fp8_linear()
        except RuntimeError as refusal:
            raise layer_building.refused(refusal) from refusal
        finally:
            # The flag would outlast this layer, and pass for the default in the next cell.
            fp8_utils.FP8_GEMM_RUNNER_BACKEND = None
    return _linear(linear, inputs)


def _linear(linear: Callable[..., Tensor], inputs: Fp8LinearInputs) -> Prepared:
    from sglang.srt.layers.quantization import fp8_utils

    layer = linear_layers.fp8_layer(inputs)
    weight, scales, block = layer.weight, layer.weight_scale_inv, layer.weight_block_size
    uses_deepgemm = linear is fp8_utils.deepgemm_w8a8_block_fp8_linear_with_fallback
    if "deepgemm" in linear.__name__:
        importlib.import_module("deep_gemm").set_pdl(True)
    if layouts.is_blackwell():
        fp8_utils.requant_block_scale_ue8m0_for_deepgemm(
            weight, scales, block, uses_deepgemm, torch.bfloat16, weight.shape
        )
    return Prepared(
        partial(linear, inputs.a, weight, block, scales),
        library=version_of("sglang"),
        dispatched=linear.__name__,
    )


@Needs(min_capability=(8, 0), multiples={"n": 64, "k": 128})
def int4_marlin(inputs: Int4Inputs) -> Prepared:
    return _weight_only(inputs, weight_loading.load_int4)


@linear_layers.FP8_ON_AMPERE
def fp8_marlin(inputs: W8A16Inputs) -> Prepared:
    return _weight_only(inputs, weight_loading.load_8_bits)


def _weight_only(
    inputs: Int4Inputs | W8A16Inputs, load: Callable[[Any, Weights], None]
) -> Prepared:
    with startup.started(inputs.a):
        from sglang.srt.layers.linear import ReplicatedLinear

        config = startup.quantization(weight_loading.quantization_config(inputs.b))
        sizes, prefix = (inputs.a.shape[1], len(inputs.b.data)), layer_building.unique_prefix()
        with layer_building.refusals():
            layer = ReplicatedLinear(*sizes, bias=False, quant_config=config, prefix=prefix)
        load(layer, inputs.b)
        layer.quant_method.process_weights_after_loading(layer)
    return Prepared(
        partial(layer.quant_method.apply, layer, inputs.a), library=version_of("sglang")
    )
