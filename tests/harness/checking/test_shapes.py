"""Kernels that are right on the timed shape and layout, and wrong on others."""

import collections
from dataclasses import replace

import pytest
import torch

from narrowbench.harness.adapters import Needs
from narrowbench.harness.checking.shape_probes import with_strided_rows
from narrowbench.harness.measuring.measure import Measurer
from narrowbench.harness.operations import OPERATIONS
from tests.harness.checking.subjects import (
    EVERY,
    adapter_of,
    assert_wrong,
    measure,
    pending,
    per_call,
    with_one_bad_tile,
)
from tests.support import kernels


@pytest.mark.parametrize("op", EVERY)
@pytest.mark.parametrize(
    ("is_bad", "probe"),
    [
        (lambda rows: rows <= 16, "one-row"),
        (lambda rows: rows > 1024 and rows % 128, "partial-tile"),
    ],
    ids=["one row", "a partial tile after whole ones"],
)
@pytest.mark.slow
def test_a_fault_at_a_shape_that_is_not_timed_is_wrong(bench, op, is_bad, probe):
    def compute(given):
        raw, is_grouped = given.honest(), op == "grouped-gemm"
        if is_bad(int(given["counts"].sum()) if is_grouped else len(given.live)):
            with_one_bad_tile(
                raw[given["starts"][given["counts"].argmax()] :] if is_grouped else raw
            )
        return raw

    row = measure(bench, op, per_call(compute))
    assert_wrong(row, probe=probe)
    assert "row " in row.cause.fields["first"]


@pytest.mark.parametrize("op", EVERY)
@pytest.mark.slow
def test_misreading_a_view_is_wrong(bench, op):
    def compute(given):
        return given.honest(given.live.as_strided(given.live.shape, (given.live.shape[1], 1)))

    assert measure(bench, op, per_call(compute)).probe == "strided-rows"


@pytest.mark.parametrize("op", ["fp8-gemm", "nvfp4-quant"])
def test_refusing_a_view_or_a_shape_is_a_note(bench, op):
    def prepare(given):
        assert given.live.is_contiguous()
        assert len(given.live) > 1
        return given.honest

    row = measure(bench, op, prepare)
    assert row.status == "ok"
    assert {"refuses the probe strided-rows", "refuses the probe one-row"} <= set(row.notes)


def test_a_kernel_that_takes_only_the_timed_shape_gets_its_hard_values_there(bench):
    def prepare(given):
        assert len(given.live) == 64
        return lambda: given.honest(given.live.half().bfloat16() if given.live.max() > 9 else None)

    assert_wrong(measure(bench, "fp8-quant", prepare), probe="huge-blocks", shape="64x256")


def relaid(change):
    def compute(given):
        outputs = given.honest()
        data, scales, *rest = outputs if isinstance(outputs, tuple) else outputs[0]
        changed = data, change(scales), *rest
        return changed if isinstance(outputs, tuple) else [changed, *outputs[1:]]

    return per_call(compute)


def padded_columns(scales):
    return scales.new_empty(scales.shape[1], len(scales) + 3).T[: len(scales)].copy_(scales)


@pytest.mark.parametrize(
    ("op", "change", "code", "found"),
    [
        ("fp8-quant", torch.Tensor.contiguous, "wrong-strides", "(2, 1)"),
        ("mx-cast", lambda x: x.T.contiguous().T, "wrong-strides", "(1, 64)"),
        ("nvfp4-quant", lambda x: x[:1024], "wrong-form", "1024 bytes with strides (1,)"),
        (
            "nvfp4-rht",
            lambda x: x.repeat_interleave(2)[::2],
            "wrong-form",
            "2048 bytes with strides (2,)",
        ),
    ],
)
def test_the_layout_of_the_scales_is_part_of_the_answer(bench, op, change, code, found):
    assert_wrong(measure(bench, op, relaid(change)), code, found=found)


def test_column_major_scales_may_be_padded(bench):
    assert measure(bench, "fp8-quant", relaid(padded_columns)).status == "ok"


@pytest.mark.parametrize("op", ["nvfp4-quant", "nvfp4-rht"])
def test_padding_that_is_not_written_is_wrong(bench, op):
    def skipping(scales):
        codes = scales.view(torch.uint8)
        return torch.where(codes > 0, codes, torch.empty_like(codes)).view(scales.dtype)

    row = measure(bench, op, relaid(skipping), m=128)
    assert_wrong(row, "wrong-padding", probe="small")


def test_probes_run_once_for_each_kernel_and_a_fault_reaches_only_that_kernels_cells(bench):
    prepared = []

    def prepare(given):
        prepared.append(len(given.live))
        if len(given.live) in (256, 512):
            return lambda: given.honest(given.live.float().clamp(-1e4, 1e4).bfloat16())
        return given.honest

    measurer, adapter = Measurer(bench, lambda row: None), adapter_of("fp8-quant", prepare)
    rows = [measurer.measure(pending("fp8-quant", m=m), adapter) for m in (64, 256, 512, 128)]
    assert [row.status for row in rows] == ["ok", "wrong", "wrong", "ok"]
    assert rows[1].cause == rows[2].cause
    assert_wrong(rows[1], probe="mixed-blocks", shape="256x256")
    assert prepared.count(1093) == 1
    assert not measurer.fails_all_shapes


def test_a_round_after_the_first_skips_the_probes(bench):
    prepared = []
    adapter = adapter_of("fp8-quant", lambda given: prepared.append(1) or given.honest)
    row = Measurer(bench, lambda row: None).measure(pending("fp8-quant"), adapter, probed=True)
    assert (row.status, len(prepared)) == ("ok", 1)


def test_probes_keep_to_the_multiples_that_a_kernel_needs(bench):
    shapes = set()

    @Needs(multiples={"m": 4, "n": 128, "k": 128})
    def adapter(inputs):
        shapes.add(inputs.shape)
        return kernels.correct.prepare(inputs)

    assert Measurer(bench, lambda row: None).measure(pending("fp8-gemm"), adapter).status == "ok"
    assert {(4, 384, 1024), (1092, 256, 384), (36, 512, 640)} < shapes


@pytest.mark.parametrize(("op", "stray"), [*((op, 3) for op in EVERY), ("fp8-quant", 0)])
def test_a_write_past_the_end_of_a_new_tensor_is_wrong(bench, op, stray):
    def compute(given):
        scratch = given.live.new_empty(40, dtype=torch.uint8)
        # torch lets a view reach only memory that its tensor owns, so that is where this strays.
        reach = min(40 + stray, scratch.untyped_storage().nbytes())
        scratch.as_strided((reach,), (1,)).fill_(7)
        return given.honest()

    row = measure(bench, op, per_call(compute))
    if stray:
        assert_wrong(row, "out-of-bounds", tensor="(40,)", count=3, first=0)
    else:
        assert (row.status, row.reason) == ("ok", None)


Pair = collections.namedtuple("Pair", "x cap")


@pytest.mark.parametrize(
    ("wrap", "key"),
    [
        (lambda x: (2, x), 1),
        (lambda x: [x], 0),
        (lambda x: {"x": x}, "x"),
        (lambda x: Pair(x, 2), 0),
    ],
)
def test_the_view_reaches_a_kernel_whatever_holds_its_inputs(wrap, key):
    problem = OPERATIONS["fp8-quant"].build(pending("fp8-quant").case, torch.device("cpu"))
    strided = with_strided_rows(replace(problem, inputs=wrap(problem.live_operand)))
    assert strided.inputs[key].stride() == (256 + 2 * 128, 1)
    with pytest.raises(TypeError, match="must hold `live_operand`"):
        with_strided_rows(replace(problem, inputs=wrap(problem.live_operand.clone())))
