"""vLLM's dense layers, as it builds them under each value of --linear-backend."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from narrowbench.harness.adapters import (
    BackendOptions,
    Prepared,
    version_of,
)
from narrowbench.harness.adapters.common import layer_building, linear_layers, weight_loading
from narrowbench.harness.adapters.vllm import releases as release
from narrowbench.harness.adapters.vllm import startup
from narrowbench.harness.formats.weights import Weights
from narrowbench.harness.operations.fp8_gemm import Fp8LinearInputs
from narrowbench.harness.operations.weight_gemms import Int4Inputs, W8A8Inputs, W8A16Inputs
from narrowbench.harness.records.cells import UnsupportedError

SLOW_IMPORTS = ("vllm._custom_ops", "vllm.model_executor.layers.linear", *startup.LAYER_IMPORTS)
_FLAG = "--linear-backend"


def fp8_block(backend: BackendOptions, inputs: Fp8LinearInputs) -> Prepared:
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.kernels.linear import init_fp8_linear_kernel
    from vllm.model_executor.layers.quantization.utils import fp8_utils, quant_utils

    release.require_kernels()
    # A server turns these custom ops on for block FP8. The dispatcher asks a model its type.
    config = VllmConfig(compilation_config=CompilationConfig(custom_ops=["+quant_fp8"]))
    config.model_config = SimpleNamespace(hf_text_config=None, dtype=torch.bfloat16)
    if not backend.is_default:
        startup.require_release()
        config.kernel_config.linear_backend = backend.value
    layer, shape = linear_layers.fp8_layer(inputs), inputs.b.data.shape
    with set_current_vllm_config(config):
        with layer_building.refusals():
            kernel = init_fp8_linear_kernel(
                activation_quant_key=quant_utils.kFp8Dynamic128Sym,
                weight_quant_key=quant_utils.kFp8Static128BlockSym,
                input_dtype=torch.bfloat16,
                out_dtype=torch.bfloat16,
                weight_shape=shape,
            )
        backend.require_kernel(name := type(kernel).__name__)
        kernel.process_weights_after_loading(layer)
    tiles, is_marlin = fp8_utils.get_w8a8_block_fp8_configs, name.startswith("Marlin")
    return Prepared(
        partial(kernel.apply_weights, layer, inputs.a),
        library=version_of("vllm"),
        tuned=bool(tiles(*shape, 128, 128)) if name.startswith("Triton") else None,
        dispatched=name,
        is_newer_ptx=is_marlin,
        # It multiplies its BF16 scales by 2^120, so it cannot hold these probes' weights of 2^24.
        skipped_probes=("wide-scales", "mixed-blocks") if is_marlin else (),
    )


def weight_only(backend: BackendOptions, inputs: W8A16Inputs | Int4Inputs) -> Prepared:
    return _prepared(backend, *_layer(backend, inputs.b, inputs.a), inputs.a)


@linear_layers.FP8_ON_AMPERE
def fp8_default(inputs: W8A16Inputs) -> Prepared:
    return weight_only(BackendOptions(flag=_FLAG, value="auto", is_default=True), inputs)


@linear_layers.FP8_ON_AMPERE
def fp8_marlin(inputs: W8A16Inputs) -> Prepared:
    marlin = BackendOptions(flag=_FLAG, value="marlin", is_default=False, kernel="Marlin")
    return weight_only(marlin, inputs)


def w8a8(backend: BackendOptions, inputs: W8A8Inputs) -> Prepared:
    """Give the layer activations that are already cast, as a server's fused norm gives them."""
    a = inputs.a
    assert a.scales is not None
    layer, kernel = _layer(backend, inputs.b, a.data.new_empty(a.data.shape, dtype=torch.bfloat16))
    from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation

    if (key := kernel.input_quant_key()) is None:
        raise UnsupportedError(f"{type(kernel).__name__} takes no activations that are cast")
    scales = a.scales.squeeze() if a.format == "fp8-tensor" else a.scales
    cast = QuantizedActivation(a.data, scales, torch.bfloat16, a.data.shape, key)
    return _prepared(backend, layer, kernel, cast)


def _layer(backend: BackendOptions, b: Weights, x: torch.Tensor) -> tuple[Any, Any]:
    """Give the loaded layer, and the object that runs its kernel. `x` is the 16-bit input."""
    with startup.started(x, linear_backend=backend.value):
        from vllm.model_executor.layers.linear import ColumnParallelLinear

        config = startup.quantization(weight_loading.quantization_config(b))
        sizes, prefix = (x.shape[1], len(b.data)), layer_building.unique_prefix()
        with layer_building.refusals():
            layer = ColumnParallelLinear(*sizes, bias=False, quant_config=config, prefix=prefix)
        holder = getattr(layer, "scheme", layer.quant_method)
        # Where no kernel takes an AWQ layer's shape, the method itself runs a slower one.
        names = ("fp8_linear", "linear_kernel", "kernel")
        kernel = next((getattr(holder, name) for name in names if hasattr(holder, name)), holder)
        backend.require_kernel(type(kernel).__name__)
        (weight_loading.load_int4 if b.format == "int4" else weight_loading.load_8_bits)(layer, b)
        layer.quant_method.process_weights_after_loading(layer)
    return layer, kernel


def _prepared(backend: BackendOptions, layer: Any, kernel: Any, given: Any) -> Prepared:
    return Prepared(
        partial(layer.quant_method.apply, layer, given),
        library=version_of("vllm"),
        dispatched=type(kernel).__name__ if backend.is_default else None,
        is_newer_ptx=type(kernel).__name__.startswith("Marlin"),
    )
