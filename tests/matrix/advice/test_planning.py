"""What `advise` measures, and what it refuses."""

import json

import pytest

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.catalog.models.lookup import load_models
from narrowbench.matrix.catalog.suites import load_suites
from narrowbench.matrix.commands.contract.flags import command_lines
from narrowbench.matrix.execution.contract_check import contract_cells
from narrowbench.matrix.planning.plan import make_plan
from narrowbench.matrix.planning.selection import Selection
from tests.matrix.advice.races import QWEN, plan

MATRIX, ENGINES = load_matrix(), load_engines().engines


def impls(cells):
    return {cell.impl for cell in cells if cell.role == "contender" and cell.op != "attention"}


def test_only_what_a_flag_can_select_is_planned_and_slow_backends_wait_to_be_asked_for():
    usual = {"sglang/default", "sglang/triton-kernels"}
    slow = {"sglang/marlin", "sglang/humming", "sglang/flashinfer-mxfp4"}
    assert impls(plan("gpt-oss-20b", ["sglang"]).plan) == usual
    assert impls(plan("gpt-oss-20b", ["sglang"], with_slow=True).plan) == usual | slow


def test_attention_is_measured_at_the_traffics_own_steps():
    traffic = Traffic(prompt_tokens=3000, output_tokens=200, users=[8, 600])
    cells = plan("Llama-3.3", servers={"traffic": traffic, "with_servers": False}).plan
    cases = [cell.case for cell in cells if cell.impl == "vllm/default"]
    steps = [(case["m"], case["q"], case["context"]) for case in cases]
    assert steps == [(8, 1, 3100), (169, 1, 3100), (1, 4096, 4096), (1, 8192, 8192)]
    rivals = {cell.impl for cell in cells if cell.role == "contender"}
    assert rivals == {"vllm/default", "vllm/flash-attn", "vllm/triton"}


def test_with_no_environment_both_engines_get_the_models_own_cases():
    order = plan("DeepSeek-V3", [], tp_sizes=[8], ms=[7], settings=["routing=skewed"])
    cases = [cell.case for cell in order.plan if cell.op == "moe" and "default" in cell.impl]
    shape = {"m": 7, "n": 256, "k": 7168, "experts": 256, "top_k": 8}
    fields = {"format": "fp8-block", "activation": "silu", "routing": "skewed", "ep_size": 1}
    assert ([env.vendor for env in order.envs], cases) == (["vllm", "sglang"], [shape | fields] * 2)


def test_a_flag_is_not_tried_if_it_would_also_change_a_layer_that_cannot_be_checked(tmp_path):
    def ops(output_weights):
        fp8 = {"type": "float", "num_bits": 8}
        block = fp8 | {"strategy": "block", "block_structure": [128, 128]}
        groups = {
            target: {"targets": [target], "weights": weights, "input_activations": fp8}
            for target, weights in (("re:.*o_proj", block | output_weights), ("Linear", block))
        }
        stated = {"quant_method": "compressed-tensors", "config_groups": groups}
        config = load_models().configs[QWEN] | {"quantization_config": stated}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return {cell.op for cell in plan(tmp_path).plan if cell.role == "contender"} - {"attention"}

    assert ops({}) == {"moe", "fp8-linear"}
    assert ops({"strategy": "channel", "block_structure": None}) == {
        "moe",
        "fp8-linear",
        "w8a8-gemm",
        "w8a16-gemm",
    }
    assert ops({"block_structure": [64, 64]}) == {"moe"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"envs": ["torch"]}, "no advice for torch-2.16.0, only for vllm 0.35 or later"),
        ({"envs": ["vllm-0.26.0"]}, "no advice for vllm-0.26.0"),
        ({"tp_sizes": [1, 2]}, "one size of each"),
        ({"ep_sizes": [2]}, "add --tp-sizes 2"),
        ({"tp_sizes": [4], "ep_sizes": [2]}, "among all 4 GPUs of TP, or not at all"),
        ({"model": "Qwen3-32B-FP8", "tp_sizes": [2], "ep_sizes": [2]}, "has none"),
        ({"model": "Qwen3-32B-FP8", "settings": ["routing=skewed"]}, "is for experts"),
        ({"settings": ["format=int4"]}, "the model decides the rest"),
        ({"model": "vllm", "envs": [QWEN]}, "the model comes first: narrowbench advise MODEL vllm"),
        ({"impls": ["vllm/humming"]}, "slow to compile, so add --slow"),
        ({"impls": ["narrowbench/*"]}, "matches none of"),
    ],
)
def test_a_question_that_has_no_answer_is_refused(options, cause):
    with pytest.raises(UsageError, match=cause):
        plan(**options)


def test_run_takes_a_backend_that_is_on_request_only_by_its_whole_name():
    def planned(*globs):
        selection = Selection(suites=["fp8-gemm"], models=[QWEN], ms=[1], impls=list(globs))
        return impls(make_plan(MATRIX, load_suites(), MATRIX.select(["vllm"]), selection).cells)

    assert "vllm/linear-cutlass" not in planned() | planned("vllm/*")
    assert planned("vllm/linear-cutlass") == {"vllm/linear-cutlass"}
    with pytest.raises(
        UsageError, match="need their whole name: vllm/linear-cutlass, vllm/linear-d"
    ):
        planned("vllm/linear-*")


@pytest.mark.parametrize("vendor", ENGINES)
def test_the_contract_check_covers_every_backend_and_none_is_our_own(vendor):
    engine, (env,) = ENGINES[vendor], MATRIX.select([vendor])
    checked = {(cell.op, cell.impl) for cell in contract_cells(MATRIX, env)}
    for flag in engine.flags:
        for backend in (flag.default, *flag.backends):
            yardsticks = ("bf16-moe", "bf16-attention")
            assert {pair for pair in backend.impls.items() if pair[0] not in yardsticks} <= checked
            assert all(impl.startswith(f"{vendor}/") for impl in backend.impls.values())
        endings = [line[-2:] for line in command_lines(engine).values()]
        assert all([flag.name, backend.value] in endings for backend in flag.backends)
