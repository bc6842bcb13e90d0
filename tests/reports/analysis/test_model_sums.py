"""A model's sum counts each layer as often as it runs, in the format that it is stored in."""

import json

import pytest

from narrowbench.matrix import cli
from tests.matrix.catalog.models.configs import QWEN_MOE
from tests.support.stored import row, tables, write

# Four blocks, of which three have experts.
CONFIG = QWEN_MOE | {"mlp_only_layers": [0]}
DENSE = [(576, 256), (256, 384), (1280, 256), (256, 640)]
EXPERTS = {"m": 8, "n": 96, "k": 256, "experts": 4, "top_k": 2, "ep_size": 2}


def dense(impl, time_us, op="w8a8-gemm", role="contender", **fields):
    cases = [{"m": 8, "n": n, "k": k} | fields for n, k in DENSE]
    return [row(impl, time_us, 8, suite="w8a8-gemm", op=op, role=role, case=c) for c in cases]


def experts(impl, time_us, op="moe", role="contender", **fields):
    return row(impl, time_us, 8, suite="moe", op=op, role=role, case=EXPERTS | fields)


ROWS = [
    *dense("a/x", 100, format="fp8-tensor"),
    *dense("a/x", 200, format="fp8-channel"),
    *dense("torch/bf16", 300, "bf16-gemm", "yardstick"),
    experts("a/slow", 4000, format="fp8-tensor", activation="silu"),
    experts("a/fast", 1000, format="fp8-tensor", activation="silu"),
    experts("a/fast", 7, format="fp8-tensor", activation="gelu"),
    experts("a/fast", 500, format="nvfp4", activation="silu"),
    experts("a/default", 3000, "bf16-moe", "yardstick"),
]


@pytest.fixture
def report(tmp_path, capsys):
    def report(quantised, rows=ROWS):
        (tmp_path / "net.json").write_text(json.dumps(CONFIG | {"quantization_config": quantised}))
        options = ["--models", str(tmp_path / "net.json"), "--ep-sizes=2"]
        cli.main(["report", str(write(tmp_path / "out", rows)), *options])
        text, said = capsys.readouterr()
        found = {title: own[0] for title, own in tables(text).items() if title.startswith("net,")}
        return {
            title.removeprefix("net, TP 1, EP 2: "): t for title, t in found.items()
        }, text + said

    return report


TENSOR, CHANNEL = "w8a8-gemm (format=fp8-tensor)", "w8a8-gemm (format=fp8-channel)"
MOE, FP4 = (f"moe (activation=silu, format={name})" for name in ("fp8-tensor", "nvfp4"))


def test_experts_are_added_to_the_dense_layers_of_the_checkpoints_format(report):
    sums, text = report({"quant_method": "fp8"})
    assert list(sums) == [f"{TENSOR} + {MOE}", TENSOR, MOE]
    # Attention runs 2 x 4 times, the MLP 2 x 1 times, and the experts 3 times.
    assert sums[f"{TENSOR} + {MOE}"] == [
        {
            "M": "8",
            "BF16": "12.0, 75% in experts",
            "Best mix in env-1": "4.00° (3.00x), 75% in experts",
        }
    ]
    assert (sums[MOE][0]["a/slow"], sums[TENSOR][0]["a/x"]) == ("12.0 (0.75x)", "1.00° (3.00x)")
    assert "° No such cast was measured, so this sum leaves it out." in text
    assert "Not in this sum: experts (fp8-tensor). Communication between GPUs is left out." in text
    assert "With an ep_size above 1, a time leaves out the communication between GPUs." in text


def test_one_sum_has_one_routing(report):
    skipped = {"quant_method": "fp8", "ignored_layers": ["model.layers.1.mlp.experts"]}
    rows = [
        experts("a/x", 1000, format=form, activation="silu", routing=routing)
        for form in ("fp8-tensor", "bf16")
        for routing in ("uniform", "skewed")
    ]
    sums, text = report(skipped, rows)
    wholes = [title for title in sums if " + " in title]
    assert [(title.count("uniform"), title.count("skewed")) for title in wholes] == [(2, 0), (0, 2)]
    assert "in experts" not in text


def test_an_unquantised_model_is_summed_in_each_format(report):
    assert list(report(None)[0]) == [f"{TENSOR} + {MOE}", TENSOR, CHANNEL, MOE, FP4]


def test_a_sum_names_the_layers_that_were_not_quantised(report):
    sums, text = report({"quant_algo": "NVFP4", "ignore": ["*self_attn*", "model.layers.0.*"]})
    assert list(sums) == [FP4]
    assert "Not in this sum: qkv (bf16), attention output (bf16), gate and up (bf16)" in text


def test_kernels_of_another_format_give_a_checkpoint_no_sum(report):
    sums, text = report({"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert sums == {}
    assert "lack net's weight 576x256 (N x K) at TP 1, in fp8-block" in text
