"""Kernels that are right on Gaussian values, and wrong on others."""

import re

import pytest
import torch

from tests.harness.checking.subjects import (
    CASTS,
    EVERY,
    FUSED_CASTS,
    GEMMS,
    assert_wrong,
    measure,
    per_call,
)

BLOCK = {"fp8-quant": 128, "nvfp4-quant": 16, "mx-cast": 32, "nvfp4-rht": 16}


@pytest.mark.parametrize("op", EVERY)
def test_the_honest_twins_pass(bench, op):
    row = measure(bench, op, per_call(lambda given: given.honest()))
    assert (row.status, row.reason, row.unranked, row.check_seed) == ("ok", None, None, 1)
    assert not [note for note in row.notes if re.search("probe|accumulation|ties|flush", note)]


@pytest.mark.parametrize("op", ["nvfp4-gemm", "nvfp4-w4a16-gemm", "fp8-quant", "nvfp4-quant"])
@pytest.mark.slow
def test_the_honest_twins_pass_in_fp16(bench, op):
    row = measure(bench, op, per_call(lambda given: given.honest()), seed=2, dtype="fp16")
    assert (row.status, row.reason) == ("ok", None)


def by_amax(given, change):
    """Cast values that were changed block by block."""
    blocks = given.live.float().unflatten(1, (-1, BLOCK[given.op]))
    changed = change(blocks, blocks.abs().amax(2, keepdim=True))
    return given.honest(changed.flatten(1).to(given.live.dtype))


@pytest.mark.parametrize("op", CASTS)
@pytest.mark.parametrize(
    ("change", "probe"),
    [
        (lambda x, amax: x / amax * amax, "zero-blocks"),
        (lambda x, amax: x * (amax > 1e-3), "tiny-"),
        (lambda x, amax: x.half(), "(tiny|huge)-"),
        (lambda x, amax: torch.where(amax > 1e6, x * torch.inf, x), "huge-blocks"),
    ],
    ids=["no epsilon", "high floor", "through FP16", "overflows"],
)
def test_a_cast_that_fails_on_hard_values_is_wrong(bench, op, change, probe):
    def cast(given):
        # Only the probes' small shape is spoilt, since the timed values must pass.
        return by_amax(given, change) if len(given.live) != 64 else given.honest()

    row = measure(bench, op, per_call(cast))
    assert_wrong(row, step="probe", probe=row.probe)
    assert row.cause.fields["shape"].startswith("16")
    assert re.match(probe, row.probe)


@pytest.mark.parametrize("op", FUSED_CASTS)
@pytest.mark.parametrize(
    ("change", "probe"),
    [
        (lambda x: x / x.abs().amax(1, True) * x.abs().amax(1, True), "zero"),
        (torch.Tensor.half, "tiny|huge"),
    ],
    ids=["no epsilon", "through FP16"],
)
def test_a_fused_cast_that_fails_on_hard_values_is_wrong(bench, op, change, probe):
    def cast(given):
        return given.honest(
            change(given.live.float()).bfloat16() if len(given.live) != 64 else None
        )

    assert re.search(probe, measure(bench, op, per_call(cast)).probe)


def summed(given, keep, width=128):
    """`keep` is what the accumulator makes of each running sum."""
    a, b = given.matrices()
    total = 0
    for left, right in zip(a.split(width, 1), b.split(width, 1), strict=True):
        total = keep(total + left @ right.T).float()
    return total.bfloat16()


def with_bits(count):
    return lambda x: (x.view(torch.int32) & -(1 << (24 - count))).view(torch.float32)


@pytest.mark.parametrize("op", GEMMS)
@pytest.mark.parametrize(
    ("keep", "probe"),
    [
        (torch.Tensor.bfloat16, "sums|blocks|scales"),
        (torch.Tensor.half, "wide-scales|long-sums"),
        (with_bits(11), "cancelling-sums|long-sums"),
    ],
    ids=["BF16", "FP16", "11 bits with any range"],
)
def test_a_sum_in_16_bits_is_wrong(bench, op, keep, probe):
    row = measure(bench, op, per_call(lambda given: summed(given, keep)))
    assert_wrong(row, "wrong-values")
    assert re.search(probe, row.probe)


@pytest.mark.parametrize("op", ["fp8-gemm", "fp8-linear"])
def test_fast_accumulation_is_a_note(bench, op):
    row = measure(bench, op, per_call(lambda given: summed(given, with_bits(14), width=32)))
    assert (row.status, row.reason) == ("ok", None)
    assert "fast accumulation: its running sums keep fewer bits than float32" in row.notes


@pytest.mark.parametrize("op", GEMMS)
def test_an_output_that_is_truncated_is_wrong(bench, op):
    def product(given):
        a, b = given.matrices()
        return with_bits(8)(a @ b.T).bfloat16()

    assert_wrong(measure(bench, op, per_call(product)))


def through_fp16(given):
    a, b = given.matrices()
    return (a.half().float() @ b.T).bfloat16()


@pytest.mark.parametrize(
    "op", ["fp8-gemm", "fp8-linear", "nvfp4-w4a16-gemm", "w8a8-gemm", "w8a16-gemm", "int4-gemm"]
)
def test_operands_that_pass_through_fp16_are_wrong(bench, op):
    assert measure(bench, op, per_call(through_fp16)).probe == "wide-scales"


@pytest.mark.parametrize("seed", range(2, 6))
@pytest.mark.parametrize("form", ["fp8-channel", "fp8-tensor", "int8-channel"])
@pytest.mark.parametrize("op", ["w8a8-gemm", "w8a16-gemm"])
def test_fp16_is_caught_under_every_seed_with_no_block_scales(bench, op, form, seed):
    assert measure(bench, op, per_call(through_fp16), seed, format=form).probe == "wide-scales"


@pytest.mark.parametrize("op", [op for op in GEMMS if op != "int4-gemm"])
def test_flushing_the_weights_subnormal_codes_or_scales_is_wrong(bench, op):
    name = "b_scales" if op.startswith("nvfp4") else "b"

    def prepare(given):
        wide = given[name].float()
        given.arguments[name] = (wide * (wide.abs() >= 2**-6)).to(torch.float8_e4m3fn)
        given.arguments.pop("b_swizzled_scales", None)
        return lambda: summed(given, torch.Tensor.float)

    probe = measure(bench, op, prepare).probe
    assert probe == ("every-code-of-b" if name == "b" else "subnormal-scales")


def test_flushing_subnormal_inputs_is_a_note(bench):
    row = measure(bench, "mx-cast", per_call(lambda g: g.honest(g.live * (g.live.abs() > 2**-126))))
    assert row.status == "ok"
    assert "does not cast blocks under 2^-100 exactly, as flushing subnormals allows" in row.notes


def test_a_seed_gives_the_same_reason_again_and_another_seed_another(bench):
    prepare = per_call(lambda given: summed(given, torch.Tensor.half))
    first, again, other = (measure(bench, "fp8-gemm", prepare, seed).reason for seed in (5, 5, 6))
    assert first == again != other
