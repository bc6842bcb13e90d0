"""SGLang's dense layers: under --fp8-gemm-backend and --fp4-gemm-backend, and Marlin's."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.adapters import (
    BLACKWELL,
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
from narrowbench.harness.adapters.flashinfer import releases as flashinfer
from narrowbench.harness.adapters.sglang import startup
from narrowbench.harness.formats.weights import Weights
from narrowbench.harness.operations.fp8_gemm import Fp8LinearInputs
from narrowbench.harness.operations.nvfp4_gemm import Nvfp4GemmInputs, W4A16Inputs
from narrowbench.harness.operations.weight_gemms import Int4Inputs, W8A16Inputs

SLOW_IMPORTS = ("sglang.srt.layers.quantization.fp8_utils", "sglang.srt.layers.linear")
_TUNED_FP4 = ("flashinfer_cutlass", "flashinfer_cutedsl")  # By a server, as it starts.


def fp8_block(backend: BackendOptions, inputs: Fp8LinearInputs) -> Prepared:
    # Up to these GPUs the default needs no start, so older releases have it too.
    if backend.is_default and torch.cuda.get_device_capability()[0] <= BLACKWELL[0]:
        from sglang.srt.layers.quantization import fp8_utils

        return _linear(fp8_utils.dispatch_w8a8_block_fp8_linear(), inputs)
    if backend.value == "flashinfer_trtllm":
        flashinfer.provide_cubins()
    with startup.started(inputs.a, fp8_gemm_runner_backend=backend.value):
        from sglang.srt.layers.quantization import fp8_utils

        with _flag_of(fp8_utils, "FP8_GEMM_RUNNER_BACKEND") as in_force:
            try:
                linear = fp8_utils.dispatch_w8a8_block_fp8_linear()
            except RuntimeError as refusal:
                raise layer_building.refused(refusal) from refusal
    prepared = _linear(linear, inputs)
    if linear is not fp8_utils.flashinfer_gemm_w8a8_block_fp8_linear_with_fallback:
        return prepared

    def run() -> Any:
        # This one function serves two values of the flag, and remembers the first that it sees.
        fp8_utils._get_flashinfer_groupwise_backend.cache_clear()
        return in_force(prepared.run)

    return replace(prepared, run=run)


@contextmanager
def _flag_of(module: ModuleType, name: str) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Take a flag's value out of its global at the end, and give a way to call with it in force.

    It would otherwise outlast this layer, and pass for the default in the next cell.
    """
    variables, value = vars(module), vars(module)[name]

    def in_force(call: Callable[[], Any]) -> Any:
        variables[name] = value
        try:
            return call()
        finally:
            variables[name] = None

    try:
        yield in_force
    finally:
        variables[name] = None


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
        config = weight_loading.quantization_config(inputs.b)
        layer = _empty_layer(len(inputs.b.data), inputs.a.shape[1], config)
        load(layer, inputs.b)
        layer.quant_method.process_weights_after_loading(layer)
    return Prepared(
        partial(layer.quant_method.apply, layer, inputs.a), library=version_of("sglang")
    )


def nvfp4(backend: BackendOptions, inputs: Nvfp4GemmInputs | W4A16Inputs) -> Prepared:
    """Prepare an NVFP4 layer. Its activations come cast, unless it keeps them in 16 bits."""
    a, b = inputs.a, inputs.b
    dtype = inputs.dtype if isinstance(inputs, Nvfp4GemmInputs) else inputs.a.dtype
    if backend.value == "flashinfer_trtllm":
        flashinfer.provide_cubins()
    with startup.started(b.data.new_empty(0, dtype=dtype), fp4_gemm_runner_backend=backend.value):
        from sglang.srt.layers.quantization import fp4_utils

        fp4_utils.initialize_fp4_gemm_config()
        kernel = fp4_utils.get_fp4_gemm_runner_backend().value
        with _flag_of(fp4_utils, "FP4_GEMM_RUNNER_BACKEND") as in_force:
            layer = _empty_layer(len(b.data), b.columns, weight_loading.NVFP4_CONFIG)
            weight_loading.load_nvfp4(layer, b, None if isinstance(a, Tensor) else a.global_scale)
            layer.quant_method.process_weights_after_loading(layer)
    layer._accepts_prequantized_fp4 = True
    given = a if isinstance(a, Tensor) else (a.data, layouts.swizzled_scales(a))
    run = partial(in_force, partial(layer.quant_method.apply, layer, given))
    if kernel in _TUNED_FP4:
        flashinfer.autotune(run, len(a.data))
    return Prepared(run, library=version_of("sglang"), dispatched=kernel)


def _empty_layer(n: int, k: int, config: dict[str, Any] | None) -> Any:
    from sglang.srt.layers.linear import ReplicatedLinear

    quantization, prefix = startup.quantization(config), layer_building.unique_prefix()
    with layer_building.refusals():
        return ReplicatedLinear(k, n, bias=False, quant_config=quantization, prefix=prefix)
