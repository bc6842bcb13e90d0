"""Our weights, in the form of the checkpoints that both engines load."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.adapters.common import int4_layouts
from narrowbench.harness.formats.elements import E2M1, E4M3
from narrowbench.harness.formats.nvfp4 import Nvfp4Tensor
from narrowbench.harness.formats.weights import Weights
from narrowbench.harness.operations.expert_reference import Experts
from narrowbench.harness.records.cells import UnmetNeedError

# Of a GPTQ checkpoint with no reordering. An engine may have no parameter for it.
_UNREAD = ("g_idx",)
_LARGEST_GROUP = 128  # A checkpoint states a larger one only as one scale for each row.
NVFP4_CONFIG: dict[str, Any] = {
    "quant_method": "modelopt_fp4",
    "quant_algo": "NVFP4",
    "group_size": 16,
    "ignore": [],
}


def quantization_config(weights: Weights) -> dict[str, Any] | None:
    """Give the config of the most usual checkpoints that hold such weights."""
    form = weights.form
    is_whole_row = _LARGEST_GROUP < form.block[1] == 2 * weights.data.shape[-1]
    size = -1 if is_whole_row else form.block[1]
    groups = {"bits": 4, "group_size": size}
    if form.scheme == "awq":
        return groups | {"quant_method": "awq", "zero_point": True, "version": "gemm"}
    if form.scheme == "gptq":
        # vLLM would otherwise look in the checkpoint's files for the quantised modules.
        listed = {"modules_in_block_to_quantize": ["mlp", "mlp.experts"]}
        return groups | listed | {"quant_method": "gptq", "sym": True, "desc_act": False}
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    int8 = fp8 | {"type": "int"}
    by_row, by_token = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
    int4 = {"num_bits": 4, "type": "int", "symmetric": not form.has_zero_points}
    int4 |= by_row if is_whole_row else {"strategy": "group", "group_size": size}
    configs: dict[str, dict[str, Any]] = {
        "fp8-block": _fp8("dynamic") | {"weight_block_size": [128, 128]},
        "fp8-tensor": _fp8("static"),
        "fp8-channel": _compressed("float-quantized", fp8 | by_row, fp8 | by_token),
        "int8-channel": _compressed("int-quantized", int8 | by_row, int8 | by_token),
        "int4": _compressed("pack-quantized", int4, None),
        "mxfp4": {"quant_method": "mxfp4"},
        "nvfp4": NVFP4_CONFIG,
    }
    return configs.get(form.name)


def _fp8(activations: str) -> dict[str, Any]:
    return {"quant_method": "fp8", "activation_scheme": activations}


def _compressed(form: str, weights: Any, activations: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"all": group}}


def require_loadable(experts: Experts) -> None:
    if experts.activation == "gpt-oss" and experts.format != "mxfp4":
        raise UnmetNeedError("needs MXFP4 for gpt-oss's experts, as its checkpoints have")


def load_experts(layer: Any, experts: Experts, prefix: str) -> None:
    """Load our experts into an engine's layer.

    They go through the layer's own loader, which knows where the kernel wants padding.
    """
    if experts.activation == "gpt-oss":
        _load_gpt_oss(layer, experts)
        return
    first, second = experts.input_limits
    shards = {
        "w1": ("w13", _half(experts.w13, 0), first),
        "w3": ("w13", _half(experts.w13, 1), first),
        "w2": ("w2", experts.w2, second),
    }
    for shard, (stem, weights, limit) in shards.items():
        for suffix, stack in _tensors(weights, limit):
            if suffix in _UNREAD and not hasattr(layer, f"{stem}_{suffix}"):
                continue
            parameter, name = getattr(layer, f"{stem}_{suffix}"), f"{prefix}.{stem}_{suffix}"
            for expert, tensor in enumerate(stack):
                parameter.weight_loader(parameter, tensor, name, shard, expert)


def _half(w13: Weights, which: int) -> Weights:
    """Give the gate's or the up projection's weights. A scale for the whole matrix goes to both."""
    return w13.map(lambda x: x.chunk(2, dim=1)[which] if x.ndim == 3 and x.shape[1] > 1 else x)


def _tensors(weights: Weights, input_limit: float) -> Iterator[tuple[str, Tensor]]:
    """Give the tensors by their names in a checkpoint, each with an entry for every expert."""
    name, data, scales, count = weights.format, weights.data, weights.scales, len(weights.data)
    if name == "int4":
        yield from int4_layouts.stored(weights).items()
        return
    yield "weight", data
    if scales is not None:
        suffix = "weight_scale_inv" if name == "fp8-block" else "weight_scale"
        yield suffix, scales.flatten() if name == "fp8-tensor" else scales
    if weights.global_scales is not None:
        yield "weight_scale_2", weights.global_scales
    largest = {"fp8-tensor": E4M3.largest, "nvfp4": E4M3.largest * E2M1.largest}
    if name in largest:
        yield (
            "input_scale",
            data.new_full((count,), input_limit / largest[name], dtype=torch.float32),
        )


def _load_gpt_oss(layer: Any, experts: Experts) -> None:
    """Copy gpt-oss's experts into the layer.

    Its checkpoints stack the experts, and alternate the gate's rows with the up projection's.
    """
    stacks = {"w13": (experts.w13, experts.w13_bias), "w2": (experts.w2, experts.w2_bias)}
    for stem, (weights, bias) in stacks.items():
        # The engines differ in what they call the bias.
        tensors = {
            "weight": weights.data,
            "weight_scale": weights.scales,
            "bias": bias,
            "weight_bias": bias,
        }
        for suffix, tensor in tensors.items():
            parameter = getattr(layer, f"{stem}_{suffix}", None)
            if tensor is not None and parameter is not None:
                ordered = (
                    torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2) if stem == "w13" else tensor
                )
                parameter.data[tuple(map(slice, ordered.shape))] = ordered


def load_8_bits(layer: Any, weights: Weights) -> None:
    assert weights.scales is not None
    layer.weight.data.copy_(weights.data)
    if weights.format != "fp8-tensor":
        layer.weight_scale.data.copy_(weights.scales)
        return
    # With a list of scales, vLLM would merge them through FP16, which the probes' values exceed.
    layer.weight_scale.data = weights.scales.squeeze().clone()
    layer.input_scale.data.fill_(1)  # Never read: the activations come cast, or stay in BF16.


def load_int4(layer: Any, weights: Weights) -> None:
    for name, tensor in int4_layouts.stored(weights).items():
        if name not in _UNREAD or hasattr(layer, name):
            getattr(layer, name).data.copy_(tensor)
    if hasattr(layer, "weight_shape"):
        layer.weight_shape.data.copy_(torch.tensor([len(weights.data), 2 * weights.data.shape[1]]))


def load_nvfp4(layer: Any, weights: Nvfp4Tensor, input_global_scale: Tensor | None) -> None:
    """Load a dense layer. A checkpoint's global scales decode, and ours encode."""
    layer.weight.data.copy_(weights.data)
    layer.weight_scale.data.copy_(weights.scales)
    layer.weight_scale_2.data.copy_(1 / weights.global_scale)
    if input_global_scale is not None:
        layer.input_scale.data.copy_(1 / input_global_scale)
