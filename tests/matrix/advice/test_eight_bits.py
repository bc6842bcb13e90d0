"""Dense layers whose 8-bit weights have no block scales."""

import json

import pytest

from narrowbench.harness.records.reasons import Reason
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models.lookup import load_models
from tests.matrix.advice.races import plan, race, taking
from tests.matrix.catalog.models.test_layers import FP8, INT8, tensors

PER_CHANNEL = "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8-dynamic"
DEFAULT, CUTLASS, TORCH = (
    ("w8a8-gemm", f"vllm/{name}") for name in ("default", "linear-cutlass", "linear-torch")
)
MARLIN, HUMMING = (("w8a16-gemm", f"vllm/linear-{name}") for name in ("marlin", "humming"))


def compressed(weights, strategy, *, dynamic):
    return tensors(weights | {"strategy": strategy}, weights | {"dynamic": dynamic})


def llama(folder, stated):
    config = load_models().configs[PER_CHANNEL] | {"quantization_config": stated}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("stated", "form", "rivals"),
    [
        (compressed(FP8, "channel", dynamic=True), "fp8-channel", {MARLIN}),
        (compressed(INT8, "channel", dynamic=True), "int8-channel", set()),
        (compressed(FP8, "tensor", dynamic=False), "fp8-tensor", {MARLIN, TORCH}),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8-tensor", {MARLIN, TORCH}),
        ({"quant_algo": "FP8"}, "fp8-tensor", {MARLIN, TORCH}),
    ],
)
def test_each_format_gets_the_backends_that_have_a_kernel_for_it(tmp_path, stated, form, rivals):
    order = plan(llama(tmp_path, stated), [], with_slow=True)
    cells = [cell for cell in order.plan if cell.role == "contender" and cell.op != "attention"]
    assert {(cell.op, cell.impl) for cell in cells} == {DEFAULT, CUTLASS, HUMMING, *rivals}
    assert {cell.case["format"] for cell in cells} == {form}


@pytest.mark.parametrize(
    "stated",
    [
        compressed(FP8, "tensor", dynamic=True),
        {"quant_method": "fp8", "activation_scheme": "dynamic"},
    ],
)
def test_dynamic_scales_beside_one_weight_scale_run_other_kernels_so_have_no_flag(tmp_path, stated):
    cells = plan(llama(tmp_path, stated)).plan
    assert {cell.op for cell in cells if cell.role == "contender"} == {"attention"}


def test_a_backend_that_keeps_bf16_activations_says_what_that_does_to_the_error(tmp_path):
    outcomes = {
        DEFAULT: taking(100, format_error=0.037, kernel_error=0.0017),
        MARLIN: taking({1: 80, 4096: 200}, format_error=0.026, kernel_error=0.0024),
    }
    found = race(tmp_path, outcomes, plan(PER_CHANNEL, quick=True))
    assert found.command == f"vllm serve {PER_CHANNEL}"
    assert found.launch("decode")["command"] == f"{found.command} --linear-backend marlin"
    # 32 blocks of four layers, and attention.
    times = [step["time_us"] for step in found.launch("decode")["steps"]]
    assert times == [128 * 80 + 3200, 128 * 200 + 3200]
    assert (
        "--linear-backend marlin lowers the error of the dense layers from 3.7% to 2.6%, "
        "since it leaves the activations in BF16."
    ) in found.text
    assert "raises" not in found.text
    assert "the casts of activations to 8 bits" in found.text


def test_a_fast_weight_only_kernel_that_is_wrong_is_never_advised(tmp_path):
    wrong = taking(10, status="wrong", reason="a wrong sum", samples_us=[])
    found = race(tmp_path, {MARLIN: wrong}, plan(PER_CHANNEL, quick=True))
    assert [launch["purpose"] for launch in found.engine["launches"]] == ["default"]
    assert "Avoid --linear-backend marlin: its output was wrong" in found.text


def test_a_wrong_probe_is_named_and_a_doubt_about_our_adapter_is_kept(tmp_path):
    doubt = "This adapter is not yet proven on compute capability 9.0, so the fault may be"
    cause = Reason.of("wrong", message="bad", unproven_on="9.0")
    fields = {"cause": cause, "reason": str(cause), "probe": "long-sums"}
    wrong = taking(10, status="wrong", samples_us=[], **fields)
    found = race(tmp_path, {MARLIN: wrong}, plan(PER_CHANNEL, quick=True))
    assert (
        f"marlin: its output was wrong on the check's hard input long-sums. {doubt}" in found.text
    )


def test_a_format_that_no_suite_has_gets_no_advice_from_attention_alone(tmp_path):
    with pytest.raises(UsageError, match=r"are in int8-tensor; the engines may not load it$"):
        plan(llama(tmp_path, compressed(INT8, "tensor", dynamic=True)))
