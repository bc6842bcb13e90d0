"""A checkpoint's formats choose what is measured."""

import json

import pytest
import torch
from safetensors.torch import save_file

from narrowbench.matrix import cli
from narrowbench.matrix.catalog.models import lookup
from tests.matrix.catalog.models.configs import LLAMA, NEMOTRON, QWEN_MOE
from tests.matrix.catalog.models.test_layers import BLOCKS, FP4, FP8, INT4, INT8, tensors

SHAPE = "--shape=m=4,n=256,k=512,experts=16,top_k=2"
PER_CHANNEL = tensors(FP8 | {"strategy": "channel"}, FP8)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the contenders that the command line plans, or None if it refuses, and what it said."""
    orders = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "narrowbench.matrix.execution.execute.execute", lambda order, _: orders.append(order)
    )
    monkeypatch.setattr("narrowbench.matrix.commands.run.conclude", lambda *_: 0)

    def run(*options, config=None, quantised=None):
        if config:
            (tmp_path / "net.json").write_text(
                json.dumps(config | {"quantization_config": quantised})
            )
            options = (*options, "--models=net.json", "--m=4")
        is_planned = cli.main(["run", "vllm", *options]) == 0
        cells = [c for c in orders[-1].plan if c.role == "contender"] if is_planned else None
        return cells, capsys.readouterr().err

    return run


def values(cells, *names):
    return {(cell.op, *map(cell.case.get, names)) for cell in cells}


def suites(cells):
    return {cell.suite for cell in cells}


@pytest.mark.parametrize(
    ("quantised", "expected"),
    [
        # Ampere serves FP8 with 16-bit activations.
        (PER_CHANNEL, {(op, "fp8-channel", None) for op in ("w8a8-gemm", "w8a16-gemm")}),
        ({"quant_method": "fp8"}, {(op, "fp8-tensor", None) for op in ("w8a8-gemm", "w8a16-gemm")}),
        (tensors(INT8 | {"strategy": "channel"}, INT8), {("w8a8-gemm", "int8-channel", None)}),
        (tensors(INT4), {("int4-gemm", None, 32)}),
        (tensors(FP4), {("nvfp4-w4a16-gemm", None, None)}),
        (
            tensors(FP4, FP4),
            {(op, None, None) for op in ("nvfp4-gemm", "nvfp4-w4a16-gemm", "nvfp4-quant")},
        ),
    ],
)
def test_a_dense_checkpoint_gets_only_the_kernels_that_it_can_use(run, quantised, expected):
    cells, _ = run(config=LLAMA, quantised=quantised)
    assert values(cells, "format", "group_size") == expected


def test_an_unquantised_model_gets_every_suite_that_fits(run):
    dense = {"fp8-gemm", "fp8-quant", "nvfp4-gemm", "nvfp4-quant"}
    dense |= {"w8a8-gemm", "int4-gemm", "fused-quant"}
    assert suites(run(config=LLAMA)[0]) == dense
    assert suites(run(config=QWEN_MOE)[0]) == dense | {"moe"}
    blocks = suites(run(config=QWEN_MOE, quantised=BLOCKS)[0])
    assert blocks == {"fp8-gemm", "fp8-quant", "fused-quant", "moe"}


def test_experts_keep_their_format_and_activation_and_skipped_layers_are_named(run):
    cells, said = run("--models=gpt-oss-20b", "--m=4", "--ep-sizes", "1", "4")
    assert values(cells, "m", "n", "k", "experts", "top_k", "ep_size", "format", "activation") == {
        ("moe", 4, 2880, 2880, 32 // size, 4, size, "mxfp4", "gpt-oss") for size in (1, 4)
    }
    assert "no suite is for dense layers in bf16: qkv, attention output" in said
    assert "communication between GPUs" in said


def test_mxfp4_experts_are_padded_to_whole_blocks_as_the_engines_pad_them(run):
    cells, said = run("--models=gpt-oss-20b", "--m=4", "--tp-sizes", "2", "4", "8")
    assert values(cells, "n") == {("moe", 1440), ("moe", 736), ("moe", 384)}
    assert "warning" not in said
    (model,) = lookup.planned(["gpt-oss-20b"], [4])
    assert [weight.n for weight in model.weights if weight.name == "experts"] == [736]


def test_a_tp_size_that_cuts_the_experts_blocks_is_named_with_its_cure(run, capsys):
    cut = "TP 4 leaves each expert 192 wide, which cuts its fp8-block blocks of 128"
    options = ["--models=Qwen3-30B-A3B-FP8", "--m=4", "--tp-sizes=4"]
    assert cut in run(*options)[1]
    assert "warning" not in run(*options, "--ep-sizes=4")[1]
    for command in ("advise", "tune"):
        assert cli.main([command, "Qwen3-30B-A3B-FP8", "vllm", "--tp-sizes=4"]) == 2
        said = capsys.readouterr().err
        assert cut in said
        assert "--ep-sizes 4 keeps them whole" in said


def test_a_layer_that_cannot_exist_is_refused_at_once(run):
    shape = "--shape=m=4,n=256,k=512,experts=4,top_k=8"
    cells, said = run(shape)
    assert cells is None
    assert "top_k is more than the 4 experts" in said
    assert run(shape, "--set=ep_size=2")[0]


def test_a_named_suite_of_another_format_runs_with_a_warning(run):
    cells, said = run("--suite=fp8-gemm", config=LLAMA, quantised=PER_CHANNEL)
    assert len({cell.parts.shape for cell in cells}) == 4
    assert "warning: net cannot use the kernels of fp8-gemm" in said
    assert "fp8-channel; w8a8-gemm would fit them" in said
    assert "warning" not in run("--suite=fp8-gemm", config=LLAMA, quantised=BLOCKS)[1]


def test_a_format_that_no_suite_has_is_named(run):
    cells, said = run(config=LLAMA, quantised={"quant_method": "bitsandbytes"})
    assert cells is None
    assert "no suite is for dense layers in bitsandbytes" in said


def test_experts_are_never_measured_as_other_work_in_silence(run):
    cells, said = run(config=NEMOTRON)
    assert "moe" not in suites(cells)
    assert "no suite has the activation relu2: experts" in said
    cells, _ = run("--suite=moe", "--set=activation=gelu", config=NEMOTRON)
    assert values(cells, "activation") == {("moe", "gelu")}


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}


@pytest.mark.parametrize(
    ("quantised", "dtype", "dense", "experts"),
    [
        (AWQ, "float16", (64, "awq", "fp16"), (64, "awq", "fp16")),
        (GPTQ, "bfloat16", (128, "gptq", "bf16"), (None, "gptq", None)),
        (tensors(INT4), "bfloat16", (32, None, "bf16"), (32, None, None)),
        (
            tensors(INT4 | {"symmetric": False}),
            None,
            *[(32, "asymmetric", x) for x in ("bf16", None)],
        ),
    ],
)
def test_int4_is_measured_as_the_checkpoint_has_it(run, quantised, dtype, dense, experts):
    cells, _ = run(config=QWEN_MOE | {"torch_dtype": dtype}, quantised=quantised)
    found = {(c.suite, *map(c.case.get, ("group_size", "scheme", "dtype"))) for c in cells}
    assert found == {("int4-gemm", *dense), ("moe", *experts)}


def test_a_field_of_int4_chooses_int4_experts(run):
    for options in ([], [SHAPE]):
        cells, _ = run("--suite=moe", "--set=scheme=awq", *options)
        assert values(cells, "format", "scheme") == {("moe", "int4", "awq")}
    assert run(SHAPE, "--set=scheme=awq", "--set=format=bf16")[0] is None


def test_ep_sizes_divide_the_experts_of_a_shape(run):
    cells, said = run(SHAPE, "--ep-sizes", "2", "8")
    assert values(cells, "experts", "ep_size", "n") == {("moe", 8, 2, 256), ("moe", 2, 8, 256)}
    assert "communication is left out" in said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([SHAPE, "--ep-sizes=3"], "3 does not divide 16 experts"),
        ([SHAPE, "--ep-sizes=2", "--set=ep_size=2"], "--ep-sizes contradicts --set ep_size"),
        (["--models=8B", "--ep-sizes=2"], "these options leave none"),
        (["--models=DeepSeek", "--ep-sizes=3"], "3 does not divide the 64 experts"),
    ],
)
def test_an_ep_size_that_cannot_apply_is_refused(run, options, message):
    cells, said = run(*options)
    assert cells is None
    assert message in said


def test_inputs_takes_a_list_of_files_and_names(run):
    for name in "ab":
        save_file({"weight": torch.ones(128, 256)}, f"{name}.safetensors")
    cells, _ = run("--suite=fp8-quant", "--set=inputs=a.safetensors, outliers,b.safetensors:w*")
    assert {cell.case["inputs"] for cell in cells} == {"a.safetensors", "b.safetensors", "outliers"}
