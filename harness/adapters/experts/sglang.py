"""SGLang's expert layer, under each value of --moe-runner-backend."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.adapters import (
    BLACKWELL,
    Adapter,
    Needs,
    Prepared,
    engines,
    layouts,
    version_of,
)
from narrowbench.harness.adapters.engines import checkpoints
from narrowbench.harness.adapters.engines import sglang as engine
from narrowbench.harness.adapters.experts import (
    DEEPGEMM,
    ON_ANY,
    ON_BLACKWELL,
    ON_HOPPER,
    ROUTES_INSIDE,
    deepgemm_grouped,
    skipped_probes,
)
from narrowbench.harness.adapters.experts.layer_cache import cached_layer
from narrowbench.harness.adapters.releases import flashinfer, flashinfer_experts, sglang_marlin
from narrowbench.harness.operations.expert_layer import GPT_OSS_LIMIT, GPT_OSS_SLOPE, MoeInputs
from narrowbench.harness.operations.grouped_gemm import GroupedInputs
from narrowbench.harness.records.cells import UnmetNeedError, require_multiples

SLOW_IMPORTS = ("sglang.srt.layers.moe.fused_moe_triton.layer",)
_GPT_OSS = {"gemm1_alpha": GPT_OSS_SLOPE, "gemm1_clamp_limit": GPT_OSS_LIMIT, "with_bias": True}
# The server's choices on the GPUs that have no TensorRT-LLM kernels, where `auto` is not enough.
_WITHOUT_CUBINS = {"nvfp4": "flashinfer_cutlass", "mxfp4": "triton_kernel"}


def _needs_cubins(backend: str) -> bool:
    if backend == "flashinfer_mxfp4":  # Other GPUs get its CUTLASS kernels.
        return torch.cuda.get_device_capability()[0] == BLACKWELL[0]
    return backend in ("flashinfer_trtllm", "flashinfer_cutedsl")


def _backend(flag: str, needs: Needs, *formats: str) -> Adapter:
    """With any format but `formats`, the flag gets past the engine's start and fails later."""

    def prepare(inputs: MoeInputs) -> Prepared:
        experts, is_gpt_oss = inputs.experts, inputs.experts.activation == "gpt-oss"
        checkpoints.require_loadable(experts)
        if experts.format == "mxfp4" and not is_gpt_oss:
            raise UnmetNeedError("needs gpt-oss's activation, for which its MXFP4 layer is written")
        config, chosen = checkpoints.quantization_config(experts.w2), flag
        if flag == "auto":
            chosen = engine.model_default(config, inputs.ep_size, is_gpt_oss=is_gpt_oss)
        is_four_bit = experts.format in ("int4", "nvfp4")
        if experts.activation == "gelu" and is_four_bit and chosen != "flashinfer_cutlass":
            raise UnmetNeedError("needs SiLU with four-bit weights")
        if experts.w2.scheme == "gptq" and inputs.x.dtype != torch.float16:
            raise UnmetNeedError("needs FP16 for GPTQ's experts, whose scales it keeps in FP16")
        lacked = None
        if _needs_cubins(chosen):
            if flag == "auto" and not flashinfer.has_cubins():
                lacked, chosen = chosen, _WITHOUT_CUBINS.get(experts.format, "auto")
            else:
                flashinfer.provide_cubins()
        if experts.activation == "gelu" and chosen == "flashinfer_trtllm":
            raise UnmetNeedError("needs SiLU under flashinfer_trtllm")
        if chosen.startswith("flashinfer"):
            flashinfer_experts.select_module(experts.format)
        with engine.started(inputs.x, ep_size=inputs.ep_size, moe_runner_backend=chosen):
            if inputs.routing.has_shared_expert and not engine.fuses_shared_expert():
                raise UnmetNeedError(f"under {chosen}, the engine runs a shared expert apart")
            key = flag, inputs.routing.has_shared_expert
            layer, kernel = cached_layer(
                inputs, key, partial(_loaded, flag, chosen, inputs, config)
            )
            run, notes = _call(layer, inputs)
        if kernel == "marlin":
            sglang_marlin.build_both_products_at_once()
        if kernel.startswith("flashinfer"):
            flashinfer.autotune(run, len(inputs.x))
        return Prepared(
            run,
            library=version_of("sglang"),
            tuned=_has_tiles(layer, experts.format) if kernel == "triton" else None,
            notes=tuple(notes),
            dispatched=kernel,
            lacked_kernel=lacked,
            skipped_probes=skipped_probes(inputs),
        )

    return replace(needs, values={"format": formats} if formats else {})(prepare)


default = _backend("auto", ON_ANY)
triton = _backend("triton", ON_ANY, "bf16", "fp8-block", "fp8-channel", "fp8-tensor", "int4")
triton_kernels = _backend("triton_kernel", replace(ON_HOPPER, max_capability=(10, 3)), "mxfp4")
_deepgemm = _backend("deep_gemm", ON_HOPPER, "bf16", "fp8-block")
cutlass = _backend("cutlass", ON_HOPPER, "fp8-block")
marlin = _backend("marlin", ON_ANY, "int4", "mxfp4", "nvfp4")
humming = _backend("humming", ON_ANY, "int4", "mxfp4")
flashinfer_cutlass = _backend(
    "flashinfer_cutlass", ON_HOPPER, "bf16", "fp8-block", "fp8-tensor", "nvfp4"
)
flashinfer_mxfp4 = _backend("flashinfer_mxfp4", ON_HOPPER, "mxfp4")
flashinfer_cutedsl = _backend("flashinfer_cutedsl", ON_BLACKWELL, "nvfp4")
flashinfer_trtllm = _backend(
    "flashinfer_trtllm", replace(ON_BLACKWELL, max_capability=(10, 7)), "bf16", "fp8-block", "nvfp4"
)


@_deepgemm.needs
def deepgemm(inputs: MoeInputs) -> Prepared:
    # There the masked layout packs the scales of four blocks into a word.
    if inputs.experts.format == "fp8-block" and layouts.is_blackwell():
        require_multiples({"k": inputs.x.shape[1]}, {"k": 512})
    return _deepgemm.prepare(inputs)


@_deepgemm.needs
def deepgemm_compact(inputs: MoeInputs) -> Prepared:
    """Left alone, the layout goes by free memory, of which a server has far less than we do."""
    kernel = _deepgemm.prepare(inputs)
    from sglang.srt.environ import envs

    def run() -> Any:
        envs.SGLANG_DEEPGEMM_STANDARD_LAYOUT.set("compact")
        try:
            return kernel.run()
        finally:
            envs.SGLANG_DEEPGEMM_STANDARD_LAYOUT.clear()

    return replace(kernel, run=run)


def _has_tiles(layer: Any, form: str) -> bool | None:
    """Whether the engine finds a tuning file, by the question that its kernel asks."""
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as files

    if form != "bf16" and not form.startswith("fp8"):
        return None
    experts, _, width = layer.w2_weight.shape
    dtype, block = None if form == "bf16" else "fp8_w8a8", 128 * (form == "fp8-block")
    by_channel = form == "fp8-channel"
    return bool(files.get_moe_configs(experts, width, dtype, block, block, by_channel))


def _loaded(
    flag: str, chosen: str, inputs: MoeInputs, config: dict[str, Any] | None
) -> tuple[Any, str]:
    """Load the layer, and name the kernel that came out."""
    layer = _empty_layer(inputs, config)
    kernel = layer.runner_backend.value if layer.runner_backend else chosen
    if flag not in ("auto", kernel):
        raise engines.other_kernel("--moe-runner-backend", flag, kernel)
    try:
        checkpoints.load_experts(layer, inputs.experts, layer.layer_name)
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
    with engines.refusals():
        return FusedMoE(
            inputs.routing.experts,
            inputs.x.shape[1],
            inputs.experts.width,
            layer_id=0,
            top_k=inputs.top_k,
            num_fused_shared_experts=int(inputs.routing.has_shared_expert),
            quant_config=engine.quantization(config),
            prefix=f"{engines.unique_prefix()}.experts",
            inplace=False,
            routing_method_type=RoutingMethodType.Renormalize,
            **(_GPT_OSS if activation == "gpt-oss" else {"activation": activation}),
        )


def _call(layer: Any, inputs: MoeInputs) -> tuple[Callable[[], Tensor], list[str]]:
    """Each call gets a view of the tokens, since the DeepGEMM runner empties its own."""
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
    engine.require_release()
    import deep_gemm

    deep_gemm.set_pdl(True)
    return deepgemm_grouped(
        inputs,
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous,
        deep_gemm.fp8_m_grouped_gemm_nt_masked,
        deep_gemm.transform_sf_into_required_layout,
        version_of("deep_gemm"),
    )
