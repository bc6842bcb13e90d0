"""The model that a server loads in place of the real one."""

import argparse
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
import torch

from narrowbench.harness.adapters.common.dummy_weights import redraw
from narrowbench.harness.adapters.vllm.engine import ENGINE
from narrowbench.harness.worker.contract.flags import parsed
from narrowbench.harness.worker.serving.dummy_model import write_model
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models import lookup
from narrowbench.matrix.catalog.models.layers import Checkpoint
from narrowbench.matrix.catalog.models.truncation import files_of, share_of
from tests.matrix.advice.races import QWEN


def test_a_share_has_one_gpus_layers_in_one_pipeline_stage():
    checkpoint = lookup.find_one("DeepSeek-V3").checkpoint
    cut = share_of(checkpoint, 8, stages=2)
    counts = {layer.name: layer.count for layer in cut.on_one_gpu().layers}
    assert (counts["q_b"], counts["gate and up"], counts["experts"]) == (31, 3, 28)
    sizes = [cut.config[key] for key in ("num_attention_heads", "moe_intermediate_size")]
    assert (sizes, cut.config["vocab_size"]) == ([16, 256], 16192)
    assert checkpoint.config["num_hidden_layers"] == 61


def test_a_stored_config_has_no_path_and_names_no_code():
    config = lookup.load_models().configs[QWEN] | {"auto_map": {"AutoConfig": "own.Code"}}
    config |= {"_name_or_path": "private", "notes": {"data": [f"{Path.home()}/secret/set.json"]}}
    text = files_of(Checkpoint("mine", "mine", config))["config.json"]
    assert not any(word in text for word in ("own.Code", "private", "secret"))
    assert json.loads(text)["num_experts"] == 128


@pytest.mark.parametrize(
    ("name", "field"), [("Mistral-Large", "sliding_window"), ("DeepSeek-Coder", "q_lora_rank")]
)
def test_a_server_gets_a_null_where_the_real_config_has_one(name, field):
    assert json.loads(files_of(lookup.find_one(name).checkpoint)["config.json"])[field] is None


def test_vllm_is_given_no_server_to_ask_for_kernels():
    with pytest.raises(requests.exceptions.InvalidSchema):
        requests.Session().get_adapter(ENGINE.variables["FLASHINFER_CUBINS_REPOSITORY"])


def test_a_cut_keeps_the_size_of_a_head_and_shortens_the_lists():
    sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32}
    blocks = {"num_hidden_layers": 6, "layer_types": ["full_attention"] * 6}
    text = {"model_type": "llama", "num_key_value_heads": 2, **sizes, **blocks}
    config = {"model_type": "llava", "text_config": text}
    text = share_of(Checkpoint("mine", "mine", config), 4, stages=2).config["text_config"]
    assert (text["head_dim"], text["num_key_value_heads"], len(text["layer_types"])) == (128, 1, 3)


def test_a_model_whose_first_blocks_lack_a_layer_is_not_cut():
    config = lookup.load_models().configs[QWEN] | {"mlp_only_layers": [40]}
    with pytest.raises(UsageError, match="no config of mine has just the layers"):
        share_of(Checkpoint("mine", "mine", config), stages=2)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tp_size"), [(QWEN, 2), ("DeepSeek-V3", 8), ("gpt-oss-20b", 1)])
def test_a_built_in_models_cut_is_a_whole_config_with_the_same_layers(tmp_path, name, tp_size):
    from transformers import AutoTokenizer

    checkpoint, folder = lookup.find_one(name).checkpoint, tmp_path / "model"
    size = write_model(files_of(share_of(checkpoint, tp_size)), folder)
    assert json.loads((folder / "config.json").read_text())["architectures"][0].endswith("CausalLM")
    assert lookup.read_layers(str(folder)).layers == checkpoint.on_one_gpu(tp_size).layers
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.decode(tokens := [200, 5000, size - 1])
    assert (len(tokenizer), len(text.split()), tokenizer.encode(text)) == (size, 3, tokens)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "read_by_engines"),
    [
        ("MiniMax-M2.5", {"rotary_dim": 64, "scoring_func": "sigmoid"}),
        ("DeepSeek-Coder-V2-Lite", {"n_group": 1, "topk_group": 1}),
    ],
)
def test_a_built_in_model_gets_the_fields_that_transformers_lacks(tmp_path, name, read_by_engines):
    write_model(files_of(lookup.find_one(name).checkpoint), tmp_path)
    assert read_by_engines.items() <= json.loads((tmp_path / "config.json").read_text()).items()


def seeded_model(model_type, **fields):
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    return AutoModel.from_config(AutoConfig.for_model(model_type, **fields))


@pytest.mark.slow
def test_a_router_on_dummy_weights_is_made_to_use_its_experts_evenly():
    sizes = {"hidden_size": 128, "intermediate_size": 32, "head_dim": 16, "vocab_size": 4096}
    counts = {"num_hidden_layers": 2, "num_local_experts": 16, "num_experts_per_tok": 2}
    model = seeded_model("gpt_oss", **sizes, **counts)
    for parameter in model.parameters():
        parameter.data.uniform_(-1e-3, 1e-3)
    loads = []
    model.layers[1].mlp.router.register_forward_hook(
        lambda router, inputs, outputs: loads.append(outputs[-1].flatten().bincount(minlength=16))
    )
    tokens = torch.randperm(4096)[None, :512]
    model(tokens)
    redraw(model)
    model(tokens)
    assert loads[0].count_nonzero() <= 3
    assert 32 < loads[1].min() <= loads[1].max() < 128


@pytest.mark.slow
@pytest.mark.parametrize("norm_weight", [1e-3, 1])
def test_a_sigmoid_router_uses_its_experts_evenly_whatever_the_engine_puts_in_its_norms(
    norm_weight,
):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 8, "vocab_size": 1024}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "q_lora_rank": 8}
    counts = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 128}
    model = seeded_model("deepseek_v3", **sizes, **heads, **counts)
    for name, parameter in model.named_parameters():
        parameter.data.uniform_(-1e-3, 1e-3)
        if "norm" in name:
            parameter.data.fill_(norm_weight)
    chosen = []
    model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, given: chosen.append(given[1]))
    redraw(model)
    model(torch.randperm(1024)[None])
    loads = chosen[0].flatten().bincount(minlength=128)
    assert 32 < loads.min() <= loads.max() < 100  # 64 each, on average.


@pytest.mark.slow
def test_a_prompts_tokens_stay_apart_in_deep_blocks_whose_weights_are_large():
    sizes = {"hidden_size": 256, "moe_intermediate_size": 8, "vocab_size": 512, "head_dim": 32}
    counts = {"num_hidden_layers": 8, "num_experts": 16, "num_experts_per_tok": 2}
    model = seeded_model("qwen3_moe", **sizes, **counts)
    # A product multiplies its input by 2.7, as with vLLM's dummy FP8 weights for Qwen3-30B-A3B.
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            parameter.data.normal_(std=2.7 * parameter.shape[-1] ** -0.5)
    chosen = []
    model.layers[-1].mlp.experts.register_forward_pre_hook(lambda _, given: chosen.append(given[1]))
    redraw(model)
    model(torch.randperm(512)[None])
    loads = chosen[0].flatten().bincount(minlength=16)
    assert 32 < loads.min() <= loads.max() < 100  # 64 each, on average.


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("weight", torch.float8_e4m3fn),
        ("w13_weight", torch.uint8),
        ("weight", torch.int8),
        ("qweight", torch.int32),
        ("w2_weight_packed", torch.int32),
    ],
)
def test_quantised_weights_that_an_engine_left_at_zero_get_random_bits(name, dtype):
    layer = torch.nn.Module()
    for own in (name, "weight_zero_point", "weight_g_idx"):
        layer.register_parameter(own, torch.nn.Parameter(torch.zeros(64, 64, dtype=dtype), False))
    redraw(torch.nn.ModuleDict({"proj": layer}))
    weight, *others = (x.view(torch.uint8) for x in layer.parameters())
    assert len(weight.unique()) >= 128
    assert getattr(layer, name).float().isfinite().all()
    assert not any(x.any() for x in others)


@pytest.mark.parametrize(
    ("name", "dtype", "left", "drawn"),
    [
        ("weight_scale_inv", torch.float32, 1, 2**-6),
        ("w13_weight_scale", torch.uint8, 127, 121),
        ("w2_weight_scale", torch.float8_e4m3fn, 0, 2**-6),
        ("weight_scale", torch.float32, 2**-11, 2**-11),  # INT8's codes are large.
        ("weight", torch.bfloat16, 2**-11, 1),
    ],
)
def test_scales_and_norms_keep_activations_in_range(name, dtype, left, drawn):
    layer = torch.nn.Module()
    layer.register_parameter(name, torch.nn.Parameter(torch.full([4], left).to(dtype), False))
    redraw(torch.nn.ModuleDict({"input_layernorm" if name == "weight" else "proj": layer}))
    assert getattr(layer, name).float().tolist() == [drawn] * 4


@pytest.mark.slow
def test_a_built_in_fp8_models_routers_stay_unquantised(tmp_path):
    write_model(files_of(lookup.find_one(QWEN).checkpoint), tmp_path)
    stated = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert stated["modules_to_not_convert"][::47] == [
        "model.layers.0.mlp.gate",
        "model.layers.47.mlp.gate",
    ]


def test_a_parsers_refusal_is_an_error_that_names_the_flag():
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", choices=["a"])
    engine = SimpleNamespace(parse=parser.parse_args)
    assert parsed(engine, "--backend a", ["--backend", "a"]) == ["--backend a"]
    with pytest.raises(ValueError, match=r"--backend b: .*invalid choice"):
        parsed(engine, "--backend b", ["--backend", "b"])
