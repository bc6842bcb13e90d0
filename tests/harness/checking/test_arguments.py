"""Kernels that take an argument for a constant, or for less than its whole range."""

import inspect

import pytest
import torch

import narrowbench
from narrowbench.harness.measuring.measure import Measurer
from tests.harness.checking.subjects import HONEST, assert_wrong, measure, pending, per_call
from tests.user_files import serving_operations


def altered(name, alter):
    """Give a right kernel that sees, in each call, what `alter` makes of one argument."""

    def compute(given):
        own = given[name]
        given.arguments[name] = alter(own)
        try:
            return given.honest()
        finally:
            given.arguments[name] = own

    return per_call(compute)


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("moe", "topk_ids"),
        ("moe", "topk_weights"),
        ("grouped-gemm", "counts"),
        ("grouped-gemm", "starts"),
    ],
)
def test_a_routing_that_is_read_ahead_is_wrong(bench, op, name):
    def prepare(given):
        given.arguments[name] = given[name].clone()
        return given.honest

    row = measure(bench, op, prepare)
    assert_wrong(row, step="fresh-before")
    assert name in row.cause.fields["live"]


def through(dtype):
    return lambda x: x.to(dtype).to(x.dtype)


@pytest.mark.parametrize(
    ("op", "case", "name", "alter", "probe"),
    [
        ("rms-norm-quant", {}, "epsilon", lambda _: 1e-6, "small-epsilon"),
        ("rms-norm-quant", {}, "epsilon", lambda x: min(x, 1e-6), "large-epsilon"),
        ("rms-norm-quant", {}, "weight", lambda x: x.clamp(-8, 8), "wide-weights"),
        ("nvfp4-quant", {}, "global_scale", lambda x: x.clamp_max(65504), "large-global-scale"),
        ("w8a8-gemm", {"format": "int8-channel"}, "b", lambda x: x.clamp_min(-127), "least-codes"),
        ("w8a16-gemm", {"format": "int8-channel"}, "b", lambda x: x.clamp_min(-127), "least-codes"),
        ("int4-gemm", {}, "b", lambda x: x | ((x & 15) == 0), "least-codes"),
        ("moe", {"format": "int4"}, "w2", lambda x: x | ((x & 15) == 0), "least-codes"),
        ("moe", {}, "topk_weights", lambda x: x * (x > 2.0**-10), "small-routing"),
        ("moe", {}, "topk_ids", through(torch.uint8), "large-top-k"),
        ("moe", {}, "topk_ids", lambda x: x[:, :8], "large-top-k"),
        ("moe", {"format": "nvfp4"}, "w2_global_scales", lambda x: x[:1].expand_as(x), None),
    ],
)
@pytest.mark.slow
def test_an_argument_takes_its_whole_range(bench, op, case, name, alter, probe):
    row = measure(bench, op, altered(name, alter), **case)
    assert_wrong(row, **({"probe": probe} if probe else {}))


@pytest.mark.slow
def test_a_slot_of_another_gpus_expert_must_add_nothing(bench):
    def compute(given):
        last = len(given["w2"]) - 1
        return altered("topk_ids", lambda ids: ids.clamp_max(last))(given)()

    assert_wrong(measure(bench, "moe", per_call(compute)), probe="foreign-slots")


@pytest.mark.slow
def test_a_kernel_that_refuses_a_large_top_k_still_gets_many_experts(bench):
    def prepare(given):
        if given["topk_ids"].shape[1] > 8:
            raise ValueError("too many")
        return altered("topk_ids", through(torch.uint8))(given)

    assert_wrong(measure(bench, "moe", prepare), probe="many-experts")


def test_an_argument_that_a_kernel_names_gets_its_other_values(bench):
    @narrowbench.kernel("int4-gemm", "test/kernel")
    def kernel(a, b, b_scales, group_size):
        return serving_operations.int4_gemm(a, b, b_scales[:, :: 128 // group_size])

    row = Measurer(bench, lambda row: None).measure(
        pending("int4-gemm"), kernel.narrowbench_adapter
    )
    assert_wrong(row, probe="other-group-size")


SCALED = [op for op, honest in HONEST.items() if "a_scales" in inspect.signature(honest).parameters]


@pytest.mark.parametrize("op", SCALED)
@pytest.mark.slow
def test_scales_may_be_copied_ahead_and_a_kernel_may_warm_up(bench, op):
    def prepare(given):
        given.arguments["a_scales"] = given["a_scales"].clone()
        given.honest()
        return given.honest

    row = measure(bench, op, prepare)
    assert (row.status, row.reason) == ("ok", None)


@pytest.mark.slow
def test_scales_that_are_combined_with_the_weights_ahead_are_wrong(bench):
    def prepare(given):
        both = given["a_scales"] * given["b_scales"].T
        return lambda: (given.live.float() @ given["b"].float().T * both).bfloat16()

    assert_wrong(measure(bench, "w8a8-gemm", prepare), "works-ahead", probe="changed-scales")


@pytest.mark.parametrize(
    ("op", "name"), [("fp8-gemm", "a_scales"), ("nvfp4-quant", "global_scale")]
)
def test_scales_that_the_first_call_keeps_are_wrong(bench, op, name):
    def prepare(given):
        kept = []

        def run():
            kept[:] = kept or [given[name].clone()]
            return altered(name, lambda _: kept[0])(given)()

        return run

    assert_wrong(measure(bench, op, prepare), probe="changed-scales")
