"""`--verify`, as far as it goes with no engine."""

import argparse
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from narrowbench.harness.records.engine_steps import (
    EngineJob,
    KernelSum,
    TracedStep,
    WantedStep,
    sums_by_function,
)
from narrowbench.harness.worker.engine_steps import read_traces
from narrowbench.reports.analysis.advice.verification import Start, Verification, wanted_steps

from narrowbench.harness.adapters import engine as servers
from narrowbench.harness.adapters.common.dummy_routing import spread_routing
from narrowbench.harness.records.results import Activity
from narrowbench.harness.worker.contract.flags import parsed
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models import lookup
from narrowbench.matrix.catalog.models.layers import Checkpoint
from narrowbench.matrix.catalog.models.truncation import cut_down
from narrowbench.matrix.commands.advise.files import advice_of, open_evidence, write_verification
from tests.matrix.advice.races import QWEN, Advised, plan, race, taking


def kernels(*spans):
    return [Activity(name=name, start_us=start, end_us=end) for name, start, end in spans]


def test_a_cut_keeps_one_gpus_layers_and_a_block_of_each_kind():
    checkpoint = lookup.find_one("DeepSeek-V3").checkpoint
    cut = cut_down(checkpoint, 8)
    counts = {x.name: n for x, n in zip(checkpoint.on_one_gpu(8).layers, cut.counts, strict=True)}
    assert (cut.blocks, counts["q_b"], counts["gate and up"], counts["experts"]) == (4, 4, 1, 3)
    assert (cut.config["num_attention_heads"], cut.config["moe_intermediate_size"]) == (16, 256)
    assert cut.weight_bytes == pytest.approx(3.71e9 + 4.44e9, rel=0.01)  # The two ends; the blocks.
    assert checkpoint.config["num_hidden_layers"] == 61


def test_a_cut_keeps_the_size_of_a_head_and_shortens_the_lists():
    sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32}
    blocks = {"num_hidden_layers": 6, "layer_types": ["full_attention"] * 6}
    text = {"model_type": "llama", "num_key_value_heads": 2, **sizes, **blocks}
    config = {"model_type": "llava", "auto_map": {"AutoConfig": "own.Code"}, "text_config": text}
    cut = cut_down(Checkpoint("mine", "mine", config), 4).config
    assert "auto_map" not in cut
    text = cut["text_config"]
    assert (text["head_dim"], text["num_key_value_heads"], len(text["layer_types"])) == (128, 1, 4)


def test_a_model_whose_first_blocks_lack_a_layer_is_not_cut():
    config = lookup.load_models().configs[QWEN] | {"mlp_only_layers": [40]}
    with pytest.raises(UsageError, match="cannot cut mine down"):
        cut_down(Checkpoint("mine", "mine", config), 1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tp_size"), [(QWEN, 2), ("DeepSeek-V3", 8), ("gpt-oss-20b", 1)])
def test_a_built_in_models_cut_is_a_whole_config_with_the_same_layers(tmp_path, name, tp_size):
    checkpoint = lookup.find_one(name).checkpoint
    cut = cut_down(checkpoint, tp_size)
    step = WantedStep(tokens=9000, phase="prefill", is_captured=False, kernels=[], main_kernels=[])
    job = EngineJob(
        vendor="", config=cut.config, side_files={}, arguments=[], variables={}, steps=[step]
    )
    config = json.loads((servers.write_model(job, tmp_path) / "config.json").read_text())
    assert config["architectures"][0].endswith("ForCausalLM")
    assert config["max_position_embeddings"] > 9000
    layers = zip(checkpoint.on_one_gpu(tp_size).layers, cut.counts, strict=True)
    assert lookup.read_layers(str(tmp_path)).layers == [replace(x, count=n) for x, n in layers]


def test_a_trace_gives_the_layers_share_and_any_kernel_that_a_step_lacked():
    wanted = WantedStep(
        tokens=4,
        phase="decode",
        is_captured=True,
        kernels=["cast", "experts", "dense"],
        main_kernels=["dense", "experts"],
    )
    lacking = kernels(("attention", 0, 5), ("cast", 10, 13), ("experts", 12, 20))
    whole = [*lacking, *kernels(("dense", 30, 34))]
    assert read_traces(wanted, [whole, lacking, whole], 99) == TracedStep(
        tokens=4,
        wall_us=99,
        device_us=19,
        layers_us=14,
        missing_kernels=["dense"],
        functions={"cast": KernelSum(1, 3), "experts": KernelSum(1, 8), "dense": KernelSum(1, 4)},
    )


def test_a_templates_instances_are_summed_as_one_function():
    names = (
        "void a::gemm<1, b<2>>(int)",
        "void a::(anonymous namespace)::gemm<3>()",
        "Memset (Device)",
    )
    sums = sums_by_function(kernels(*((name, 1, 3) for name in names)))
    assert sums == {"a::gemm": KernelSum(2, 4), "Memset": KernelSum(1, 2)}


@pytest.mark.slow
def test_a_router_on_dummy_weights_is_made_to_use_its_experts_evenly():
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 128, "intermediate_size": 32, "head_dim": 16, "vocab_size": 4096}
    counts = {"num_hidden_layers": 2, "num_local_experts": 16, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model("gpt_oss", **sizes, **counts))
    for parameter in model.parameters():
        parameter.data.uniform_(-1e-3, 1e-3)
    loads = []
    model.layers[1].mlp.router.register_forward_hook(
        lambda router, inputs, outputs: loads.append(outputs[-1].flatten().bincount(minlength=16))
    )
    tokens = torch.randperm(4096)[None, :512]
    model(tokens)
    spread_routing(model)
    model(tokens)
    assert loads[0].count_nonzero() <= 3
    assert 32 < loads[1].min() <= loads[1].max() < 128


@pytest.mark.slow
@pytest.mark.parametrize("norm_weight", [1e-3, 1])
def test_a_sigmoid_router_uses_its_experts_evenly_whatever_the_engine_puts_in_its_norms(
    norm_weight,
):
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 2048, "moe_intermediate_size": 8, "vocab_size": 1024}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "q_lora_rank": 8}
    counts = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 128}
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model("deepseek_v3", **sizes, **heads, **counts))
    for name, parameter in model.named_parameters():
        parameter.data.uniform_(-1e-3, 1e-3)
        if "norm" in name:
            parameter.data.fill_(norm_weight)
    chosen = []
    model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, given: chosen.append(given[1]))
    spread_routing(model)
    model(torch.randperm(1024)[None])
    loads = chosen[0].flatten().bincount(minlength=128)
    assert 32 < loads.min() <= loads.max() < 100  # 64 each, on average.


def test_a_parsers_refusal_is_an_error_that_names_the_flag():
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", choices=["a"])
    engine = SimpleNamespace(parse=parser.parse_args)
    assert parsed(engine, "--backend a", ["--backend", "a"]) == ["--backend a"]
    with pytest.raises(ValueError, match=r"--backend b: .*invalid choice"):
        parsed(engine, "--backend b", ["--backend", "b"])


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    launched = kernels(("cast", 0, 1), ("marlin", 1, 9))
    outcomes = {"vllm/marlin": taking(80, kernels=launched, host_us=90)}
    folder = race(tmp_path_factory.mktemp("raced"), outcomes, plan(quick=True)).folder
    evidence = open_evidence(folder)
    return folder, evidence, advice_of(evidence, folder).engines[0]


def verified(raced, counts=(4, 4, 4), **changes):
    """Of four blocks. With the default, the layers take 1200 µs of a step's 1500."""
    folder, evidence, engine = raced
    times = [
        {"layers_us": 1200, "device_us": 1500, "wall_us": 3000, "missing_kernels": []},
        {"layers_us": 1130, "device_us": 1430, "wall_us": 2950, "missing_kernels": []} | changes,
    ]
    starts = [
        Start(
            env=engine.env,
            settings=launch.settings,
            steps=[
                TracedStep(tokens=m, **own | {"wall_us": own["wall_us"] + jitter})
                for m in (1, 4096)
            ],
        )
        for jitter in (0, 20, -20)
        for launch, own in zip(engine.launches, times, strict=True)
    ]
    found = Verification(run=evidence.run.run, blocks=4, counts=list(counts), starts=starts)
    write_verification(found, folder)
    return Advised(folder)


def test_the_engine_is_asked_for_the_kernels_that_the_advised_layers_launched(raced):
    _, evidence, engine = raced
    decode, prefill = wanted_steps(evidence, engine.env, engine.launches[1])
    assert decode.main_kernels == ["fp8-linear of vllm/default", "marlin"]
    assert decode.kernels == ["cast", *decode.main_kernels]
    assert (decode.phase, prefill.phase, prefill.is_captured) == ("decode", "prefill", False)


def test_a_layer_that_an_engine_may_fold_away_need_not_be_in_its_trace(tmp_path):
    def named_by_shape(cell):
        name = f"{cell.case['n']}x{cell.case['k']}"
        return taking(100, kernels=kernels((name, 0, 1)))(cell)

    order = plan("DeepSeek-V3", tp_sizes=[8], ms=[1], impls=["vllm/default"])
    evidence = open_evidence(race(tmp_path, {"vllm/default": named_by_shape}, order).folder)
    (engine,) = advice_of(evidence, tmp_path).engines
    (step,) = wanted_steps(evidence, engine.env, engine.launches[0])
    # kv_b, and the shared expert's two.
    assert {*step.kernels} - {*step.main_kernels} == {"4096x512", "512x7168", "7168x256"}


def test_the_measured_change_stands_beside_the_one_predicted_for_the_cut_model(raced):
    found = verified(raced)
    decode, prefill = found.engine["checks"][1]["steps"]
    assert (decode["predicted_us"], decode["traced_us"]) == (4 * 280, 1130)
    changes = [
        (step["device"]["change_us"], step["device"]["predicted_change_us"])
        for step in (decode, prefill)
    ]
    assert changes == [(-70, -80), (-70, -80)]
    assert "Verified on 4 blocks: the engine starts with the advised flags" in found.text
    assert "Launch with:" in found.text
    assert "over 15% off" not in found.text


@pytest.mark.parametrize(
    ("layers_us", "marlin", "cause"),
    [
        (2000, KernelSum(4, 900), "marlin takes 900 µs in the engine, not 32."),
        (900, KernelSum(3, 20), "the engine launches marlin 3 times, not 4."),
    ],
)
def test_a_gap_names_the_kernel_that_does_most_to_make_it(raced, layers_us, marlin, cause):
    functions = {"cast": KernelSum(4, 4), "fp8-linear of vllm/default": KernelSum(8, 8)}
    text = verified(raced, layers_us=layers_us, functions=functions | {"marlin": marlin}).text
    assert "With the advised flags, the prediction is over 15% off at M = 1, 4096." in text
    assert f"At M = 1, the largest part is that {cause}" in text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"wall_us": 3600}, "was slower with the advised flags"),
        ({"device_us": 1700}, "was slower with the advised flags"),
        ({"missing_kernels": ["marlin"]}, "the engine's trace lacks marlin"),
    ],
)
def test_advice_that_the_engine_contradicts_says_so_first(raced, changes, words):
    found = verified(raced, **changes)
    assert words in found.text
    assert "but the engine did not confirm them:\n\n```sh" in found.text


def test_another_runs_verification_is_refused(raced):
    with pytest.raises(UsageError, match="does not fit the run beside it"):
        verified(raced, counts=[4])
