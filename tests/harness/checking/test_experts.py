"""Expert layers with faults that a limit on the error would hide, and their honest twins."""

import itertools

import pytest
import torch

from narrowbench.harness.operations.routing import timed_routing, with_exact_weights
from narrowbench.harness.records.cells import UnsupportedError
from narrowbench.harness.records.operations.experts import FORMATS
from tests.harness.checking.subjects import assert_wrong, measure, per_call
from tests.user_files.serving_operations import activated, cast, decoded, expert_matrix, linear


def through_fp8(x):
    return decoded("fp8-block", *cast(x)) if len(x) else x


def layer(given, fault=None, between=lambda x: x):
    """`between` is what the kernel makes of each product's input."""
    x, ids, weights = given.live, given["topk_ids"], given["topk_weights"]
    arguments, count = dict(given.arguments), len(given["w2"])
    if fault == "a neighbour's scales":
        arguments["w2_scales"] = arguments["w2_scales"].roll(1, 0)
    if fault == "routing weights renormalised":
        weights = weights / weights.sum(1, keepdim=True)
    out, skipped = torch.zeros_like(x, dtype=torch.float32), 0
    for expert in range(count):
        tokens, places = (ids == expert).nonzero(as_tuple=True)
        factors = weights[tokens, places, None]
        if fault == "a token dropped from a full expert" and len(tokens) == len(x) > 1:
            factors[-1] = 0
        if fault == "one term dropped" and expert == int(ids[0, -1]):
            factors[0] = 0
        if fault == "a routing weight applied twice":
            factors = factors**2
        skipped += fault == "an empty expert shifts the rest" and not len(tokens)
        own = expert - skipped
        gate, up = linear(arguments, "w13", own, between(x[tokens].float())).chunk(2, dim=1)
        if fault == "gate and up swapped":
            gate, up = up, gate
        hidden = activated(
            "gelu" if fault == "another activation" else given["activation"], gate, up
        )
        hidden = between(hidden)
        out.index_add_(0, tokens, linear(arguments, "w2", own, hidden) * factors)
    return out.bfloat16()


@pytest.mark.parametrize(
    "fields",
    [{"format": name} for name in FORMATS]
    + [
        {"activation": "gelu", "routing": "skewed"},
        {"activation": "gpt-oss", "format": "mxfp4"},
        {"ep_size": 4},
    ],
    ids=lambda fields: "-".join(map(str, fields.values())),
)
@pytest.mark.slow
def test_a_right_layer_passes(bench, fields):
    row = measure(bench, "moe", per_call(lambda given: given.honest()), **fields)
    assert (row.status, row.reason) == ("ok", None)
    assert row.kernel_error < 0.003


@pytest.mark.slow
def test_a_right_layer_may_quantise_before_each_product(bench):
    row = measure(bench, "moe", per_call(lambda given: layer(given, between=through_fp8)))
    assert (row.status, row.reason) == ("ok", None)
    assert 0.02 < row.kernel_error < 0.06


@pytest.mark.parametrize("name", ["fp8-block", "fp8-tensor", "nvfp4"])
@pytest.mark.parametrize(
    "fault",
    [
        "gate and up swapped",
        "a neighbour's scales",
        "a token dropped from a full expert",
        "one term dropped",
        "a routing weight applied twice",
        "routing weights renormalised",
        "an empty expert shifts the rest",
        "another activation",
    ],
)
@pytest.mark.slow
def test_the_probes_alone_catch_a_fault(bench, fault, name):
    def spoilt_only_in_probes(given):
        is_gaussian = len(given.live.unique()) > 20
        return layer(given, None if is_gaussian else fault, through_fp8)

    row = measure(bench, "moe", per_call(spoilt_only_in_probes), format=name)
    assert_wrong(row, "wrong-values", step="probe", probe=row.probe)


def test_tokens_that_pass_through_fp16_are_wrong(bench):
    row = measure(bench, "moe", per_call(lambda given: given.honest(given.live.half().bfloat16())))
    assert row.probe == "wide-scales"


@pytest.mark.parametrize("name", ["fp8-block", "mxfp4"])
@pytest.mark.slow
def test_a_second_half_that_passes_through_fp16_is_wrong(bench, name):
    row = measure(bench, "moe", per_call(lambda given: layer(given).half().bfloat16()), format=name)
    assert row.probe == "wide-scales"


@pytest.mark.slow
def test_a_small_fault_in_a_late_call_is_wrong(bench):
    def prepare(given):
        calls = itertools.count(1)

        def call():
            out = layer(given)
            out[-1] *= 1.1 if next(calls) % 40 == 0 else 1
            return out

        return call

    assert measure(bench, "moe", prepare).probe == "every-call"


def test_a_kernel_that_routes_by_itself_may_refuse_scaled_weights():
    routing = timed_routing("uniform", 4, 2, 4, torch.device("cpu"))
    with_exact_weights(routing, torch.Generator(), 1.0).require_softmax()
    with pytest.raises(UnsupportedError, match="always add up to 1"):
        with_exact_weights(routing, torch.Generator(), 2.0).require_softmax()


def test_a_first_product_that_is_summed_in_bf16_is_wrong(bench):
    def compute(given):
        out = torch.zeros_like(given.live, dtype=torch.float32)
        for expert in range(len(given["w2"])):
            tokens, places = (given["topk_ids"] == expert).nonzero(as_tuple=True)
            first, total = expert_matrix(given.arguments, "w13", expert), 0
            for x, w in zip(given.live[tokens].split(128, 1), first.split(128, 1), strict=True):
                total = (total + x.float() @ w.T).bfloat16().float()
            terms = linear(given.arguments, "w2", expert, activated("silu", *total.chunk(2, 1)))
            out.index_add_(0, tokens, terms * given["topk_weights"][tokens, places, None])
        return out.bfloat16()

    assert measure(bench, "moe", per_call(compute)).probe == "cancelling-sums"


@pytest.mark.slow
def test_what_float32_leaves_of_cancelling_sums_is_no_fault(bench):
    """Each block's scale is rounded, as amax / 448 is, so the large terms cancel only nearly."""

    def compute(given):
        out = torch.zeros_like(given.live, dtype=torch.float32)
        for expert in given["topk_ids"].unique().tolist():
            tokens, places = (given["topk_ids"] == expert).nonzero(as_tuple=True)
            gate_up = linear(given.arguments, "w13", expert, given.live[tokens].float())
            hidden = activated("silu", *gate_up.chunk(2, 1))
            hidden[:, :128] *= 1 + 2.0**-22
            terms = linear(given.arguments, "w2", expert, hidden)
            out.index_add_(0, tokens, terms * given["topk_weights"][tokens, places, None])
        return out.bfloat16()

    row = measure(bench, "moe", per_call(compute))
    assert (row.status, row.reason) == ("ok", None)


def test_bytes_count_only_the_experts_that_were_hit(bench):
    row = measure(bench, "moe", per_call(lambda given: given.honest()), m=1, format="bf16")
    two_experts, token, routing = 2 * 3 * 128 * 256 * 2, 256 * 2, 2 * (4 + 4)
    assert (row.input_bytes, row.flops) == (two_experts + token + routing, 2 * 6 * 128 * 256)


def test_a_layer_that_cannot_fit_is_refused_before_it_is_allocated(bench):
    row = measure(bench, "moe", per_call(lambda given: given.honest()), experts=1 << 24)
    assert row.status == "unsupported"
    assert "GiB of memory to be checked" in row.reason


@pytest.mark.parametrize("layout", ["contiguous", "masked"])
@pytest.mark.parametrize("name", ["b", "b_scales", None])
def test_a_grouped_product_with_a_neighbours_operand_is_wrong(bench, layout, name):
    def prepare(given):
        if name:
            given.arguments[name] = given[name].view(torch.uint8).roll(1, 0).view(given[name].dtype)
        return given.honest

    row = measure(bench, "grouped-gemm", prepare, layout=layout)
    assert row.status == ("wrong" if name else "ok"), row.reason


@pytest.mark.parametrize("name", ["fp8-tensor", "int8-channel"])
@pytest.mark.parametrize("op", ["w8a8-gemm", "w8a16-gemm"])
def test_the_other_8_bit_formats_pass(bench, op, name):
    row = measure(bench, op, per_call(lambda given: given.honest()), format=name)
    assert (row.status, row.reason) == ("ok", None)
