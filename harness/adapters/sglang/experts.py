"""SGLang's expert layer, under each value of --moe-runner-backend."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.adapters import (
    BLACKWELL,
    HOPPER,
    BackendOptions,
    Prepared,
    require_8_bit_tensor_cores,
    require_gpu,
    version_of,
)
from narrowbench.harness.adapters.common import layer_building, layouts, weight_loading
from narrowbench.harness.adapters.common.expert_layers import (
    DEEPGEMM,
    ROUTES_INSIDE,
    deepgemm_grouped,
    skipped_probes,
)
from narrowbench.harness.adapters.common.layer_cache import cached_layer
from narrowbench.harness.adapters.flashinfer import expert_module
from narrowbench.harness.adapters.flashinfer import releases as flashinfer
from narrowbench.harness.adapters.sglang import marlin_build, startup
from narrowbench.harness.operations.expert_reference import GPT_OSS_LIMIT, GPT_OSS_SLOPE, MoeInputs
from narrowbench.harness.operations.grouped_gemm import GroupedInputs
from narrowbench.harness.records.cells import UnmetNeedError, require_multiples

SLOW_IMPORTS = ("sglang.srt.layers.moe.fused_moe_triton.layer",)
_GPT_OSS = {"gemm1_alpha": GPT_OSS_SLOPE, "gemm1_clamp_limit": GPT_OSS_LIMIT, "with_bias": True}
# The server's choices on the GPUs that have no TensorRT-LLM kernels, where `auto` is not enough.
_WITHOUT_CUBINS = {"nvfp4": "flashinfer_cutlass", "mxfp4": "triton_kernel"}


def _needs_cubins(backend: str) -> bool:
    if backend == "flashinfer_mxfp4":  # Other GPUs get its CUTLASS kernels.
        return torch.cuda.get_device_capability()[0] == BLACKWELL[0]
    return backend.startswith(("flashinfer_trtllm", "flashinfer_cutedsl"))


def expert_layer(backend: BackendOptions, inputs: MoeInputs) -> Prepared:
    flag = backend.value
    experts, is_gpt_oss = inputs.experts, inputs.experts.activation == "gpt-oss"
    weight_loading.require_loadable(experts)
    if experts.format == "mxfp4" and not is_gpt_oss:
        raise UnmetNeedError("needs gpt-oss's activation, for which its MXFP4 layer is written")
    config, chosen = weight_loading.quantization_config(experts.w2), flag
    if flag == "auto":
        chosen = startup.model_default(config, inputs.ep_size, is_gpt_oss=is_gpt_oss)
    is_four_bit = experts.format in ("int4", "nvfp4")
    if experts.activation == "gelu" and is_four_bit and chosen != "flashinfer_cutlass":
        raise UnmetNeedError("needs SiLU with four-bit weights")
    if experts.w2.scheme == "gptq" and inputs.x.dtype != torch.float16:
        raise UnmetNeedError("needs FP16 for GPTQ's experts, whose scales it keeps in FP16")
    if experts.format.startswith("fp8"):
        require_8_bit_tensor_cores(experts.format)
    if (chosen, experts.format) == ("marlin", "mxfp4"):
        require_gpu(HOPPER, version_of("sglang"))
    # There the masked layout, which is DeepGEMM's own choice, packs four blocks' scales in a word.
    may_be_masked = flag == "deep_gemm" and not backend.variables
    if may_be_masked and experts.format == "fp8-block" and layouts.is_blackwell():
        require_multiples({"k": inputs.x.shape[1]}, {"k": 512})
    lacked = None
    if _needs_cubins(chosen):
        if flag == "auto" and not flashinfer.has_cubins():
            lacked, chosen = chosen, _WITHOUT_CUBINS.get(experts.format, "auto")
        else:
            flashinfer.provide_cubins()
    if experts.activation == "gelu" and chosen.startswith("flashinfer_trtllm"):
        raise UnmetNeedError(f"needs SiLU under {chosen}")
    if chosen.startswith("flashinfer"):
        expert_module.select_module(experts.format)
    with startup.started(inputs.x, ep_size=inputs.ep_size, moe_runner_backend=chosen):
        if inputs.routing.has_shared_expert and not startup.fuses_shared_expert():
            raise UnmetNeedError(f"under {chosen}, the engine runs a shared expert apart")
        key = flag, inputs.routing.has_shared_expert
        layer, kernel = cached_layer(inputs, key, partial(_loaded, backend, chosen, inputs, config))
        run, notes = _call(layer, inputs)
    if kernel == "marlin":
        marlin_build.build_both_products_at_once()
    if kernel.startswith("flashinfer"):
        flashinfer.autotune(run, len(inputs.x))
    return Prepared(
        _under(backend.variables, run),
        library=version_of("sglang"),
        tuned=_has_tiles(layer, experts.format) if kernel == "triton" else None,
        notes=tuple(notes),
        dispatched=kernel,
        lacked_kernel=lacked,
        skipped_probes=skipped_probes(inputs),
    )


def _under(variables: Mapping[str, str], call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Set the server's variables for each call alone, since other backends share the process."""
    from sglang.srt.environ import envs

    def run() -> Tensor:
        for name, value in variables.items():
            getattr(envs, name).set(value)
        try:
            return call()
        finally:
            for name in variables:
                getattr(envs, name).clear()

    return run if variables else call


def _has_tiles(layer: Any, form: str) -> bool | None:
    """Tell whether the engine finds a tuning file, by the lookup that its kernel uses."""
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as files

    if form != "bf16" and not form.startswith("fp8"):
        return None
    experts, _, width = layer.w2_weight.shape
    dtype, block = None if form == "bf16" else "fp8_w8a8", 128 * (form == "fp8-block")
    by_channel = form == "fp8-channel"
    return bool(files.get_moe_configs(experts, width, dtype, block, block, by_channel))


def _loaded(
    backend: BackendOptions, chosen: str, inputs: MoeInputs, config: dict[str, Any] | None
) -> tuple[Any, str]:
    """Load the layer, and name the kernel that came out."""
    layer = _empty_layer(inputs, config)
    kernel = layer.runner_backend.value if layer.runner_backend else chosen
    backend.require_kernel(kernel)
    try:
        weight_loading.load_experts(layer, inputs.experts, layer.layer_name)
    except RuntimeError as error:
        if inputs.experts.w2.scheme != "asymmetric" or "must match the size" not in str(error):
            raise
        raise UnmetNeedError("needs zero points transposed from compressed-tensors'") from error
    layer.quant_method.process_weights_after_loading(layer)
    return layer, kernel


def _empty_layer(inputs: MoeInputs, config: dict[str, Any] | None) -> Any:
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.moe.utils import RoutingMethodType

    activation = inputs.experts.activation
    with layer_building.refusals():
        return FusedMoE(
            inputs.routing.experts,
            inputs.x.shape[1],
            inputs.experts.width,
            layer_id=0,
            top_k=inputs.top_k,
            num_fused_shared_experts=int(inputs.routing.has_shared_expert),
            quant_config=startup.quantization(config),
            prefix=f"{layer_building.unique_prefix()}.experts",
            inplace=False,
            routing_method_type=RoutingMethodType.Renormalize,
            **(_GPT_OSS if activation == "gpt-oss" else {"activation": activation}),
        )


def _call(layer: Any, inputs: MoeInputs) -> tuple[Callable[[], Tensor], list[str]]:
    """Give the call to time, and the notes for its row.

    Each call gets a view of the tokens, since the DeepGEMM runner empties its own.
    """
    from sglang.srt.layers.moe.topk import StandardTopKOutput, TopK, TopKOutputFormat

    x, routing, logits = inputs.x, inputs.routing, inputs.routing.logits
    router = TopK(inputs.top_k, layer_id=0)
    router.bind_runner_backend(layer.runner_backend, routing_method_type=layer.routing_method_type)
    if router.topk_config.output_format != TopKOutputFormat.STANDARD:
        routing.require_softmax()
        return lambda: layer(x[:], router.forward_cuda(x, logits)), [ROUTES_INSIDE]
    given = StandardTopKOutput(routing.weights, routing.ids, logits)
    return lambda: layer(x[:], given), []


@DEEPGEMM
def grouped(inputs: GroupedInputs) -> Prepared:
    startup.require_release()
    import deep_gemm

    deep_gemm.set_pdl(True)
    return deepgemm_grouped(
        inputs,
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous,
        deep_gemm.fp8_m_grouped_gemm_nt_masked,
        deep_gemm.transform_sf_into_required_layout,
        version_of("deep_gemm"),
    )
