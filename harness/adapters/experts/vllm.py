"""vLLM's expert layer, under each value of --moe-backend."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.adapters import Adapter, Needs, Prepared, engines, version_of
from narrowbench.harness.adapters.engines import checkpoints
from narrowbench.harness.adapters.engines import vllm as engine
from narrowbench.harness.adapters.experts import (
    DEEPGEMM,
    ON_ANY,
    ON_BLACKWELL,
    ON_HOPPER,
    ROUTES_INSIDE,
    deepgemm_grouped,
)
from narrowbench.harness.adapters.releases import flashinfer
from narrowbench.harness.operations.expert_layer import MoeInputs
from narrowbench.harness.operations.grouped_gemm import GroupedInputs
from narrowbench.harness.records.cells import UnsupportedError

SLOW_IMPORTS = ("vllm.model_executor.layers.fused_moe.layer", *engine.LAYER_IMPORTS)
_ACTIVATIONS = {"gpt-oss": "swigluoai"}


def _backend(flag: str, kernel_names: str, needs: Needs) -> Adapter:
    """`kernel_names` is a pattern for the classes that the flag promises."""

    def prepare(inputs: MoeInputs) -> Prepared:
        checkpoints.require_loadable(inputs.experts)
        if flag == "flashinfer_trtllm":
            flashinfer.provide_cubins()
        with engine.started(inputs.x, expert_parallel=inputs.ep_size > 1, moe_backend=flag):
            layer = _layer(inputs)
            run = engine.in_a_step(_call(layer, inputs))
        kernel = _kernel_name(layer, inputs.x)
        if not re.match(kernel_names, kernel):
            raise UnsupportedError(f"with --moe-backend {flag}, the engine runs {kernel} here")
        inside = [ROUTES_INSIDE] * layer.quant_method.is_monolithic
        if kernel.startswith(("FlashInfer", "TrtLlm")):
            _autotune(run)
        return Prepared(
            run,
            library=version_of("vllm"),
            tuned=_has_tiles(layer, inputs) if kernel == "TritonExperts" else None,
            notes=(f"dispatched to {kernel}", *inside),
        )

    return needs(prepare)


default = _backend("auto", "", ON_ANY)
triton = _backend("triton", "(OAI|UnfusedOAI)?Triton", ON_ANY)
deepgemm = _backend("deep_gemm", "DeepGemm", ON_HOPPER)
cutlass = _backend("cutlass", "Cutlass", ON_HOPPER)
marlin = _backend("marlin", "Marlin", ON_ANY)
humming = _backend("humming", "Humming", ON_ANY)
flashinfer_cutlass = _backend("flashinfer_cutlass", "FlashInferExperts", ON_HOPPER)
flashinfer_cutedsl = _backend("flashinfer_cutedsl", "FlashInferCuteDSL", ON_HOPPER)
flashinfer_trtllm = _backend("flashinfer_trtllm", "TrtLlm", ON_BLACKWELL)


def _layer(inputs: MoeInputs) -> Any:
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    experts, prefix = inputs.experts, f"{engines.unique_prefix()}.experts"
    is_gpt_oss = experts.activation == "gpt-oss"
    config = checkpoints.quantization_config(experts.format)
    with engines.refusals():
        layer = FusedMoEFactory(
            inputs.routing.experts,
            inputs.top_k,
            inputs.x.shape[1],
            experts.width,
            quant_config=engine.quantization(config, is_gpt_oss=is_gpt_oss),
            tp_size=inputs.ep_size,
            prefix=prefix,
            activation=_ACTIVATIONS.get(experts.activation, experts.activation),
            has_bias=is_gpt_oss,
        ).routed_experts
    checkpoints.load_experts(layer, experts, prefix)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def _kernel_name(layer: Any, x: Tensor) -> str:
    """Some classes hand small shapes to Triton."""
    kernel = layer.quant_method.moe_kernel.fused_experts
    if hasattr(kernel, "fallback_experts"):
        kernel = kernel._select_experts_impl(x, layer.w13_weight, layer.w2_weight)
    return type(kernel).__name__


def _has_tiles(layer: Any, inputs: MoeInputs) -> bool:
    """Whether the engine finds a tuning file, by the question that its kernel asks."""
    from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs

    kernel, (experts, _, width) = layer.quant_method.moe_kernel.fused_experts, layer.w2_weight.shape
    dtype, block = kernel.quant_config.config_name(inputs.x.dtype), kernel.block_shape or (0, 0)
    return bool(get_moe_configs(experts, width, dtype, *block))


def _call(layer: Any, inputs: MoeInputs) -> Callable[[], Tensor]:
    x, routing, method = inputs.x, inputs.routing, layer.quant_method
    if method.is_monolithic:
        routing.require_softmax()
        forward = partial(layer.forward_monolithic, router_logits=routing.logits())
    else:
        ids = routing.ids.to(method.topk_indices_dtype or torch.int32)
        forward = partial(layer.forward_modular, topk_weights=routing.weights, topk_ids=ids)
    width = x.shape[1]
    padding = 0 if method.skip_forward_padding else layer.moe_config.hidden_dim - width
    return lambda: forward(torch.nn.functional.pad(x, (0, padding)) if padding else x)[:, :width]


def _autotune(run: Callable[[], Tensor]) -> None:
    """The server does this as it starts."""
    from vllm.utils.flashinfer import autotune

    try:
        with autotune():
            run()
    except RuntimeError as error:
        if "Artifact not found locally" not in str(error):
            raise
        raise UnsupportedError("FlashInfer would download files that no lock covers") from error


@DEEPGEMM
def grouped(inputs: GroupedInputs) -> Prepared:
    engine.require_release()
    from vllm.utils import deep_gemm

    return deepgemm_grouped(
        inputs,
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous,
        deep_gemm.fp8_m_grouped_gemm_nt_masked,
        deep_gemm.transform_sf_into_required_layout,
        version_of(deep_gemm._import_deep_gemm().__name__),
    )
