"""`advise` refuses what an engine does not load, and prints what a checkpoint needs."""

import json
import shlex
from dataclasses import replace

import pytest

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.matrix.catalog.models.features import features_of
from narrowbench.reports.analysis.advice.engines import ServerSettings
from tests.matrix.advice.races import plan
from tests.matrix.catalog.models.test_layers import BLOCKS, INT4, tensors

FLAGS = load_engines()
DENSE = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2}
EXPERTS = {"model_type": "qwen3_moe", "num_hidden_layers": 2}
AWQ = FLAGS.features["awq"].example


@pytest.fixture
def model(tmp_path):
    def save(config, quantised=None, **side_files):
        files = {"config": config | {"quantization_config": quantised}, **side_files}
        for name, fields in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(fields))
        return tmp_path

    return save


def command(question, vendor, name="net"):
    return shlex.split(FLAGS.engines[vendor].command(name, question, ServerSettings({}, [])))


@pytest.mark.parametrize("name", sorted({x for e in FLAGS.engines.values() for x in e.refuses}))
def test_each_refusal_has_an_example_for_the_contract_check(name):
    assert list(features_of(FLAGS.features[name].checkpoint(name))) == [name]


@pytest.mark.parametrize(
    ("feature", "words"), [("gptq-act-order", "desc_act"), ("sparse", "sparse weights")]
)
def test_a_checkpoint_that_the_named_engine_does_not_load_is_refused(model, feature, words):
    with pytest.raises(UsageError, match=f"vllm-[0-9.]+ does not load .*{words}"):
        plan(model(DENSE, FLAGS.features[feature].example))


def test_with_no_engine_named_the_one_that_refuses_is_left_out(model, capsys):
    order = plan(model(EXPERTS, FLAGS.features["gptq-act-order"].example), [])
    assert [env.vendor for env in order.envs] == ["sglang"]
    assert "does not load GPTQ with reordered activations" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "quantised", "tp_size", "cut"),
    [
        (DENSE | {"intermediate_size": 29568}, AWQ, 2, "down layer 14784 wide.* groups of 128"),
        (DENSE | {"intermediate_size": 11008}, BLOCKS, 4, "gate and up layer 2752 wide"),
        (EXPERTS, AWQ, 4, "each expert 192 wide"),
        (
            {"model_type": "qwen2_moe", "num_hidden_layers": 2, "moe_intermediate_size": 1024}
            | {"shared_expert_intermediate_size": 384},
            AWQ,
            2,
            "shared expert down layer 192 wide",
        ),
    ],
)
def test_tp_may_not_cut_a_block_or_a_group(model, config, quantised, tp_size, cut):
    assert plan(model(config, quantised)).plan
    with pytest.raises(UsageError, match=cut):
        plan(model(config, quantised), tp_sizes=[tp_size])


def test_small_groups_allow_a_larger_tp(model):
    cases = [cell.case for cell in plan(model(EXPERTS, tensors(INT4)), tp_sizes=[8]).plan]
    assert {(x["n"], x["group_size"]) for x in cases if "experts" in x} == {(96, 32)}


def test_a_method_that_only_a_side_file_states_is_printed(model):
    question = plan(
        model(EXPERTS, quantize_config=FLAGS.features["gptq-side-file"].example)
    ).question
    assert command(question, "vllm") == ["vllm", "serve", "net", "--quantization", "gptq"]
    assert command(question, "sglang")[-2:] == ["--quantization", "gptq_marlin"]


def test_a_revision_goes_in_its_own_flag(model):
    question = replace(plan(model(DENSE, AWQ)).question, revision="v1.2")
    assert command(question, "vllm", "org/net@v1.2")[2:] == ["org/net", "--revision", "v1.2"]


@pytest.mark.parametrize(
    ("fields", "tokenizer", "is_needed"),
    [
        ({}, {}, False),
        ({"auto_map": {"AutoConfig": "own.Config"}}, {}, False),
        ({"auto_map": {"AutoConfig": "own.Config"}}, {"auto_map": {"AutoTokenizer": []}}, True),
        ({"auto_map": {"AutoConfig": "own.Config"}, "model_type": "kimi_k2"}, {}, True),
    ],
)
def test_a_models_own_code_is_trusted_only_where_it_is_needed(model, fields, tokenizer, is_needed):
    config = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]} | fields
    question = plan(model(config, BLOCKS, tokenizer_config=tokenizer)).question
    assert ("--trust-remote-code" in command(question, "vllm")) == is_needed


def test_a_cut_dense_layer_is_told_the_largest_tp_that_fits(model):
    with pytest.raises(UsageError, match="--tp-sizes 2 keeps them whole"):
        plan(model(DENSE | {"intermediate_size": 11008}, AWQ), tp_sizes=[8])


def test_a_fused_layer_in_two_formats_is_refused(model):
    with pytest.raises(UsageError, match="block 0's qkv layer differ in format"):
        plan(model(DENSE, tensors(INT4, ignore=["re:.*q_proj"])))


@pytest.mark.parametrize("fields", [{"version": "gemv"}, {"zero_point": False}])
def test_awq_in_another_packing_is_not_taken_for_the_usual_one(model, fields):
    with pytest.raises(UsageError, match="the engines may not load it"):
        plan(model(DENSE, AWQ | fields))
