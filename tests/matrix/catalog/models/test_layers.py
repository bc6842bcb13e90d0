"""Fusing, sharing among GPUs, and formats. Each expected size is worked out by hand."""

import re

import pytest

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models import patterns
from narrowbench.matrix.catalog.models.layers import Checkpoint
from narrowbench.matrix.catalog.models.lookup import read_layers
from tests.matrix.catalog.models.configs import (
    DEEPSEEK,
    FAMILIES,
    GEMMA4,
    LLAMA,
    MIXTRAL,
    NEMOTRON,
    QWEN_HYBRID,
    QWEN_MOE,
)


def read(fields, *split, side=None):
    return Checkpoint(
        "net", "config.json", fields, {"hf_quant_config.json": side} if side else {}
    ).on_one_gpu(*split)


def sizes(share):
    return [(layer.name, layer.n, layer.k, layer.count) for layer in share.layers]


def experts_of(share):
    return next(layer for layer in share.layers if layer.kind == "moe")


def test_deepseek_v3_on_one_of_eight_gpus():
    share = read_layers("DeepSeek-V3", 8)
    assert sizes(share) == [
        ("q_a and kv_a", 2112, 7168, 61),
        ("q_b", 3072, 1536, 61),
        ("kv_b", 4096, 512, 61),
        ("attention output", 7168, 2048, 61),
        ("gate and up", 4608, 7168, 3),
        ("down", 7168, 2304, 3),
        ("experts", 256, 7168, 58),
        ("shared expert gate and up", 512, 7168, 58),
        ("shared expert down", 7168, 256, 58),
    ]
    assert {layer.format for layer in share.layers} == {"fp8-block"}
    assert {"the routers", "the multi-token prediction blocks"} < set(share.left_out)


@pytest.mark.parametrize(
    ("tp_size", "ep_size", "experts", "width", "queries"),
    [
        (8, 1, 256, 256, 3072),
        (8, 8, 32, 2048, 3072),
        (8, 2, 128, 512, 3072),
        (1, 8, 32, 2048, 24576),
    ],
)
def test_ep_deals_out_experts_and_the_rest_of_tp_divides_them(
    tp_size, ep_size, experts, width, queries
):
    share = read_layers("DeepSeek-V3", tp_size, ep_size)
    layer = experts_of(share)
    assert (layer.experts, layer.n, layer.top_k, layer.ep_size) == (experts, width, 8, ep_size)
    assert share.layers[1].n == queries
    assert "communication between GPUs" in share.left_out


def test_hybrid_attention_is_shared_by_its_own_heads():
    found = sizes(read(QWEN_HYBRID, 2))
    assert found[:3] == [
        ("linear attention qkvz", 2 * 16 + 2 * 72, 256, 3),
        ("linear attention gates", 6, 256, 3),
        ("linear attention output", 256, 72, 3),
    ]
    assert ("qkv", (2 * 4 + 2) * 48, 256, 1) in found
    assert sizes(read(NEMOTRON, 4))[0] == ("mamba input", 2 * 48 + 2 * 16 + 2, 256, 1)


def test_values_that_equal_keys_keep_their_rows_as_in_a_server():
    fields = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    assert ("qkv", (8 + 2) * 64, 256, 1) in sizes(read(fields))


def test_each_block_of_a_searched_model_has_its_own_parts():
    blocks = [
        {"attention": {"n_heads_in_group": 8}, "ffn": {"ffn_mult": 2.625}},
        {"attention": {"no_op": True}, "ffn": {"replace_with_linear": True}},
    ]
    searched = {"model_type": "nemotron-nas", "num_hidden_layers": 2, "block_configs": blocks}
    share = read(LLAMA | searched)
    assert [size[1:] for size in sizes(share)] == [
        (480, 256, 1),
        (256, 384, 1),
        (1024, 256, 1),
        (256, 512, 1),
    ]
    assert "the layers of the kind 'linear stand-in'" in share.left_out


@pytest.mark.parametrize(
    ("fields", "activation"),
    [(MIXTRAL, "silu"), (GEMMA4, "gelu"), (FAMILIES["gpt-oss"], "gpt-oss"), (NEMOTRON, "relu2")],
)
def test_the_experts_activation(fields, activation):
    assert experts_of(read(fields)).activation == activation


def test_a_family_that_transformers_lacks_is_read_only_if_it_is_reviewed():
    fields = DEEPSEEK | {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}
    assert read(fields).layers == read(DEEPSEEK).layers


def test_a_class_stands_for_a_missing_model_type():
    fields = {key: value for key, value in LLAMA.items() if key != "model_type"}
    assert read(fields | {"architectures": ["LlamaForCausalLM"]}).layers == read(LLAMA).layers


def test_an_mlp_has_its_architectures_gate_whatever_the_activation():
    assert ("gate and up", 1280, 256, 4) in sizes(read(LLAMA | {"hidden_act": "gelu"}))
    assert experts_of(read(MIXTRAL | {"hidden_act": "relu2"})).activation == "gated relu2"


def test_a_nested_decoder_takes_the_defaults_of_its_own_type():
    share = read(
        {"model_type": "gemma3", "text_config": {"hidden_size": 256}, "vision_config": {"a": 1}}
    )
    assert sizes(share)[0] == ("qkv", (8 + 2 * 4) * 256, 256, 26)
    assert "the vision encoder" in share.left_out


@pytest.mark.parametrize(
    ("fields", "split", "message"),
    [
        (LLAMA | {"model_type": "qwen"}, (), "its model_type 'qwen' is not one that"),
        ({"architectures": ["NovelForCausalLM"]}, (), "its architecture .*NovelForCausalLM"),
        (
            LLAMA | {"architectures": ["Eagle3LlamaModel"]},
            (),
            "'Eagle3LlamaModel' is no known class",
        ),
        (LLAMA | {"expert_count": 8}, (), "nothing says what expert_count sizes in llama"),
        (DEEPSEEK | {"side_lora_rank": 64}, (), "nothing says what side_lora_rank sizes"),
        (LLAMA | {"v_head_dim": 64}, (), "its v_head_dim would change a layer"),
        (LLAMA | {"model_type": "opt"}, (), "would change a layer, but opt has no such field"),
        (LLAMA | {"quantization": {"bits": 4, "group_size": 64}}, (), "Apple's MLX format"),
        (LLAMA | {"is_encoder_decoder": True}, (), "an encoder and a decoder"),
        (LLAMA | {"num_hidden_layers": 10**9}, (), "the limit is 1000"),
        (LLAMA | {"layer_types": ["full_attention"]}, (), "layer_types has only 1 entry,"),
        (LLAMA | {"quantization_config": "fp8"}, (), "quantization_config is 'fp8', not an object"),
        (LLAMA | {"quantization_config": {"bits": 4}}, (), "neither quant_method nor quant_algo"),
        (
            LLAMA | {"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}},
            (),
            "no regular",
        ),
        (MIXTRAL | {"num_experts_per_tok": 5}, (), "takes 5 experts, but there are only 4"),
        (MIXTRAL, (1, 3), "--ep-sizes: 3 does not divide the 4 experts of net"),
        (QWEN_MOE | {"num_experts": 6}, (4, 3), "--ep-sizes: 3 does not divide TP 4"),
        (QWEN_MOE | {"moe_intermediate_size": 100}, (8,), "8 does not divide the expert width 100"),
    ],
)
def test_a_guess_or_a_bad_field_is_refused_with_its_cause(fields, split, message):
    with pytest.raises(UsageError, match=message):
        read(fields, *split)


def tensors(weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **more}


FP8, INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}
FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "data_type": "int"}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (None, ("bf16", None, False)),
        (BLOCKS, ("fp8-block", None, False)),
        (BLOCKS | {"weight_block_size": [64, 64]}, ("fp8-64x64", None, False)),
        ({"quant_method": "fp8"}, ("fp8-tensor", None, False)),
        ({"quant_method": "fbgemm_fp8"}, ("fp8-channel", None, False)),
        (tensors(FP8 | {"strategy": "channel"}, FP8), ("fp8-channel", None, False)),
        (tensors(FP8 | {"strategy": "tensor"}, FP8), ("fp8-tensor", None, False)),
        (
            tensors(FP8 | {"strategy": "block", "block_structure": [128, 128]}, FP8),
            ("fp8-block", None, False),
        ),
        (tensors(FP8 | {"strategy": "channel"}), ("fp8-w8a16", None, False)),
        (tensors(INT8 | {"strategy": "channel"}, INT8), ("int8-channel", None, False)),
        (tensors(INT4), ("int4", 32, False)),
        (tensors(INT4, FP8), ("int4-w4a8", None, False)),
        (tensors(FP4, FP4), ("nvfp4", None, False)),
        (tensors(FP4), ("nvfp4", None, True)),
        (tensors(FP4 | {"group_size": 32}), ("mxfp4", None, False)),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, ("int4", 64, False)),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, ("int4", 256, False)),
        ({"quant_method": "gptq", "bits": 8}, ("int8-w8a16", None, False)),
        (AUTO_ROUND, ("int4", 128, False)),
        (AUTO_ROUND | {"data_type": "mx_fp4", "act_bits": 4}, ("mxfp4", None, False)),
        (AUTO_ROUND | {"act_bits": 8}, ("int-w4a8", None, False)),
        ({"quant_algo": "FP8"}, ("fp8-tensor", None, False)),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}, ("nvfp4", None, True)),
        ({"quant_algo": None, "kv_cache_quant_algo": "FP8"}, ("bf16", None, False)),
        ({"quant_method": "bitsandbytes"}, ("bitsandbytes", None, False)),
    ],
)
def test_each_tools_fields_give_the_format(stated, expected):
    qkv = read(LLAMA | {"quantization_config": stated}).layers[0]
    assert (qkv.format, qkv.group_size, qkv.weight_only) == expected


ATTENTION = {"qkv": 4, "attention output": 4}
NVFP4 = {"quant_algo": "NVFP4"}
PHI = LLAMA | {"model_type": "phi"}
PHI_MODULES = [["self_attn.dense"], ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]]
PHI_MODULES += [["mlp.fc1"], ["mlp.fc2"]]


@pytest.mark.parametrize(
    ("fields", "stated", "unquantised"),
    [
        (LLAMA, BLOCKS | {"modules_to_not_convert": ["gate", "model.layers.0.mlp.gate"]}, {}),
        (
            LLAMA | {"num_hidden_layers": 12},
            BLOCKS | {"ignored_layers": ["model.layers.1.mlp"]},
            {"gate and up": 1, "down": 1},
        ),
        (LLAMA, BLOCKS | {"ignored_layers": ["model.layers.2.self_attn.qkv_proj"]}, {"qkv": 1}),
        (LLAMA, BLOCKS | {"ignored_layers": ["vision.layers.0.self_attn.o_proj"]}, {}),
        (MIXTRAL, {"quant_method": "mxfp4"}, ATTENTION),
        (MIXTRAL, NVFP4 | {"ignore": ["model.layers.3.block_sparse_moe*"]}, {"experts": 1}),
        (
            MIXTRAL,
            NVFP4 | {"exclude_modules": ["language_model.model.layers.*.self_attn*"]},
            ATTENTION,
        ),
        (
            GEMMA4,
            NVFP4 | {"ignore": ["model.language_model.layers.0.mlp*"]},
            {"gate and up": 1, "down": 1},
        ),
        (NEMOTRON, NVFP4 | {"ignore": ["backbone.layers.0.mixer.in_proj"]}, {"mamba input": 1}),
        (DEEPSEEK, NVFP4 | {"ignore": ["*.kv_a_proj_with_mqa"]}, {"kv_a_proj_with_mqa": 4}),
        (
            DEEPSEEK,
            tensors(
                INT4, ignore=["re:.*mlp.gate$", r"re:.*mlp\.down_proj", "re:.*shared.*(gate|up)"]
            ),
            {"down": 1, "shared expert gate and up": 3},
        ),
        (LLAMA, tensors(INT4, ignore=["model.layers.0.self_attn"]), {}),
        (LLAMA, {"quant_method": "awq", "modules_to_not_convert": ["attn", "gate"]}, ATTENTION),
        (LLAMA, tensors(INT4, ignore=["re:.*mlp.gate"]), {"gate_proj": 4}),
        (LLAMA, tensors(INT4, ignore=[r"re:.*\.attn\..*", "visual.blocks.0.attn.qkv"]), {}),
        (NEMOTRON, tensors(INT4, ignore=["re:.*out_proj"]), {"mamba output": 1}),
        (PHI, {"quant_method": "gptq", "modules_in_block_to_quantize": PHI_MODULES}, {}),
        (
            PHI,
            {"quant_method": "gptq", "modules_in_block_to_quantize": PHI_MODULES[1:]},
            {"attention output": 4},
        ),
        (
            LLAMA,
            AUTO_ROUND | {"extra_config": {"model.layers.0.mlp.down_proj": {"bits": 16}}},
            {"down": 1},
        ),
        (
            LLAMA,
            AUTO_ROUND | {"extra_config": {r"layers\.[01]\.self_attn": {"bits": 16}}},
            dict.fromkeys(ATTENTION, 2),
        ),
        (LLAMA, AUTO_ROUND | {"block_name_to_quantize": "model.layers,visual.blocks"}, {}),
        (LLAMA, {"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}}}, ATTENTION),
    ],
)
def test_skipped_layers_stay_in_bf16(fields, stated, unquantised):
    layers = read(fields | {"quantization_config": stated}).layers
    assert {layer.name: layer.count for layer in layers if layer.format == "bf16"} == unquantised


@pytest.mark.parametrize(
    "name",
    ["model.layers.0.self_attn.wo", "model.layers.*.mlp.fc3*", "hidden_to_out", "re:.*_dense_x$"],
)
def test_a_listed_module_that_is_not_known_is_refused_by_name(name):
    with pytest.raises(UsageError, match=f"it lists '{re.escape(name)}', which is no known"):
        read(LLAMA | {"quantization_config": BLOCKS | {"ignore": ["lm_head", name]}})


def test_experts_that_differ_in_format_are_refused():
    whole = [f"model.layers.0.mlp.experts.{expert}.down_proj" for expert in range(8)]
    ignore = [*whole, "model.layers.2.mlp.experts.5.down_proj"]
    with pytest.raises(UsageError, match="the experts of block 2 differ in format"):
        read(QWEN_MOE | {"quantization_config": BLOCKS | {"ignore": ignore}})


@pytest.mark.parametrize(
    ("ignore", "message"),
    [
        ([r"re:(\w+\.?)+lm_head"], r"stopped in the expression .*lm_head"),
        (["a"] * 10**6, "the limit is 200000"),
    ],
    ids=["slow", "many"],
)
def test_lists_that_would_take_too_long_are_refused(monkeypatch, ignore, message):
    monkeypatch.setattr(patterns, "_MOST_SECONDS", 0.5)
    with pytest.raises(UsageError, match=message):
        read(LLAMA | {"quantization_config": tensors(INT4, ignore=ignore)})


def formats(share):
    return [layer.format for layer in share.layers]


def test_one_checkpoint_may_mix_formats():
    modules = {f"model.layers.{i}.mlp.experts": NVFP4 for i in range(4)}
    modules |= {f"model.layers.{i}.self_attn.o_proj": {"quant_algo": "FP8"} for i in range(4)}
    side = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": modules}}
    assert formats(read(QWEN_MOE, side=side)) == ["bf16", "fp8-tensor", "nvfp4"]

    stated = tensors(FP8 | {"strategy": "channel"}, FP8)
    stated["config_groups"]["group_1"] = {"targets": ["re:.*experts.*"], "weights": INT4}
    assert formats(read(QWEN_MOE | {"quantization_config": stated})) == [
        "fp8-channel",
        "fp8-channel",
        "int4",
    ]

    fields = QWEN_MOE | {"quantization_config": BLOCKS, "expert_dtype": "fp4"}
    assert formats(read(fields)) == ["fp8-block", "fp8-block", "mxfp4"]
    again = BLOCKS | {
        "quantized_layers": {"layers.0.mlp.experts": NVFP4},
        "ignore": ["*.self_attn.*"],
    }
    assert formats(read(fields | {"quantization_config": again})) == [
        "fp8-block",
        "fp8-block",
        "nvfp4",
        "mxfp4",
    ]
