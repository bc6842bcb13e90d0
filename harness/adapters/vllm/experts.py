"""vLLM's expert layer, under each value of --moe-backend."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from narrowbench.harness.adapters import BackendOptions, Prepared, version_of
from narrowbench.harness.adapters.common import layer_building, weight_loading
from narrowbench.harness.adapters.common.expert_layers import (
    DEEPGEMM,
    ROUTES_INSIDE,
    deepgemm_grouped,
    skipped_probes,
)
from narrowbench.harness.adapters.common.layer_cache import cached_layer
from narrowbench.harness.adapters.flashinfer import expert_module
from narrowbench.harness.adapters.flashinfer import releases as flashinfer
from narrowbench.harness.adapters.humming.tile_cache import keep_tile_choices
from narrowbench.harness.adapters.vllm import startup
from narrowbench.harness.operations.expert_reference import MoeInputs
from narrowbench.harness.operations.grouped_gemm import GroupedInputs

SLOW_IMPORTS = ("vllm.model_executor.layers.fused_moe.layer", *startup.LAYER_IMPORTS)
_ACTIVATIONS = {"gpt-oss": "swigluoai"}
# These build modules from the cubins, or from the headers that come with them.
_NEED_CUBINS = ("TrtLlm", "FlashInferCuteDSL")


def expert_layer(backend: BackendOptions, inputs: MoeInputs) -> Prepared:
    flag = backend.value
    weight_loading.require_loadable(inputs.experts)
    expert_module.select_module(inputs.experts.format)
    key = flag, max(len(inputs.x), startup.BATCHED_TOKENS)
    layer, in_a_step, lacked = cached_layer(inputs, key, partial(_loaded, flag, inputs))
    run, kernel = in_a_step(_call(layer, inputs)), _kernel_name(layer, inputs.x)
    backend.require_kernel(kernel)
    if kernel.startswith(("FlashInfer", "TrtLlm")):
        flashinfer.autotune(run, len(inputs.x))
    return Prepared(
        run,
        library=version_of("vllm"),
        tuned=_has_tiles(layer, inputs) if kernel == "TritonExperts" else None,
        notes=(ROUTES_INSIDE,) if layer.quant_method.is_monolithic else (),
        dispatched=kernel,
        lacked_kernel=lacked,
        is_newer_ptx=kernel.startswith("Marlin"),
        skipped_probes=skipped_probes(inputs),
    )


def _loaded(flag: str, inputs: MoeInputs) -> tuple[Any, startup.InAStep, str | None]:
    """Load the layer, and give it with the wrapper for its calls.

    The third value names the default's first choice, if that lacks FlashInfer's cubins.
    """
    keep_tile_choices()
    lacked = None
    with ExitStack() as stack:
        stack.enter_context(
            startup.started(inputs.x, expert_parallel=inputs.ep_size > 1, moe_backend=flag)
        )
        layer = _empty_layer(inputs)
        while (chosen := layer.quant_method.experts_cls).__name__.startswith(_NEED_CUBINS):
            if flag != "auto" or flashinfer.has_cubins():
                flashinfer.provide_cubins()
                break
            # The engine is asked again, as if that kernel did not run here.
            absent = mock.patch.object(chosen, "_supports_current_device", return_value=False)
            stack.enter_context(absent)
            lacked, layer = lacked or chosen.__name__, _empty_layer(inputs)
        weight_loading.load_experts(layer, inputs.experts, layer.layer_name)
        layer.quant_method.process_weights_after_loading(layer)
        return layer, startup.in_a_step(), lacked


def _empty_layer(inputs: MoeInputs) -> Any:
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    experts, prefix = inputs.experts, f"{layer_building.unique_prefix()}.experts"
    is_gpt_oss = experts.activation == "gpt-oss"
    config = weight_loading.quantization_config(experts.w2)
    with layer_building.refusals():
        return FusedMoEFactory(
            inputs.routing.experts,
            inputs.top_k,
            inputs.x.shape[1],
            experts.width,
            quant_config=startup.quantization(config, is_gpt_oss=is_gpt_oss),
            tp_size=inputs.ep_size,
            prefix=prefix,
            activation=_ACTIVATIONS.get(experts.activation, experts.activation),
            has_bias=is_gpt_oss,
        ).routed_experts


def _kernel_name(layer: Any, x: Tensor) -> str:
    """Name the kernel class that runs on `x`. Some classes hand small shapes to Triton."""
    kernel = layer.quant_method.moe_kernel.fused_experts
    if hasattr(kernel, "fallback_experts"):
        kernel = kernel._select_experts_impl(x, layer.w13_weight, layer.w2_weight)
    return type(kernel).__name__


def _has_tiles(layer: Any, inputs: MoeInputs) -> bool:
    """Tell whether the engine finds a tuning file, by the lookup that its kernel uses."""
    from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs

    kernel, (experts, _, width) = layer.quant_method.moe_kernel.fused_experts, layer.w2_weight.shape
    dtype, block = kernel.quant_config.config_name(inputs.x.dtype), kernel.block_shape or (0, 0)
    return bool(get_moe_configs(experts, width, dtype, *block))


def _call(layer: Any, inputs: MoeInputs) -> Callable[[], Tensor]:
    x, routing, method = inputs.x, inputs.routing, layer.quant_method
    if method.is_monolithic:
        routing.require_softmax()
        forward = partial(layer.forward_monolithic, router_logits=routing.logits)
    else:
        ids = routing.ids.to(method.topk_indices_dtype or torch.int32)
        forward = partial(layer.forward_modular, topk_weights=routing.weights, topk_ids=ids)
    width = x.shape[1]
    padding = 0 if method.skip_forward_padding else layer.moe_config.hidden_dim - width
    return lambda: forward(torch.nn.functional.pad(x, (0, padding)) if padding else x)[:, :width]


@DEEPGEMM
def grouped(inputs: GroupedInputs) -> Prepared:
    startup.require_release()
    from vllm.utils import deep_gemm

    return deepgemm_grouped(
        inputs,
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous,
        deep_gemm.fp8_m_grouped_gemm_nt_masked,
        deep_gemm.transform_sf_into_required_layout,
        version_of(deep_gemm._import_deep_gemm().__name__),
    )
