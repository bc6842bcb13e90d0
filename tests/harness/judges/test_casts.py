"""The judge of casts, against right kernels and ones with a known fault."""

from dataclasses import replace

import pytest
import torch

from narrowbench.harness.adapters import Needs, Prepared
from narrowbench.harness.adapters.torch import casts as torch_casts
from narrowbench.harness.adapters.torch import gemm
from narrowbench.harness.formats import hadamard
from narrowbench.harness.formats.elements import E2M1, E4M3
from narrowbench.harness.formats.layouts import pack_nibbles, swizzle, unpack_nibbles
from narrowbench.harness.formats.mx import quantize_mx
from narrowbench.harness.formats.nvfp4 import default_global_scale, quantize_nvfp4
from narrowbench.harness.judges import WrongResultError
from narrowbench.harness.judges.casts import Cast, CastJudge
from narrowbench.harness.judges.schemes import NVFP4
from narrowbench.harness.measuring.measure import Measurer
from narrowbench.harness.operations import OPERATIONS, casts
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.operations.casts import MX_MODES, CastMode
from narrowbench.harness.records.reasons import Reason
from narrowbench.harness.records.results import METHODS, Measurement
from narrowbench.matrix.catalog.suites import load_suites
from tests.harness.checking.subjects import assert_wrong

CPU = torch.device("cpu")
MODES = load_suites()["mx-cast"].fields["mode"]


def measure(bench, op, adapter, lift_gates=False, **case):
    cell = Cell(env="env", suite=op, op=op, case={"m": 256, "k": 384} | case, impl="test/kernel")
    measurer = Measurer(bench, announce=lambda row: None, lift_gates=lift_gates)
    return measurer.measure(Measurement.pending(cell, METHODS["cpu"], "run"), adapter)


def kernel(cast):
    """`cast` gives the canonical output."""
    return Needs()(lambda inputs: Prepared(lambda: as_tensors(cast(inputs)), as_casts))


def as_tensors(output):
    if isinstance(output, Cast):
        return [output.data, output.scales, output.global_scale]
    return output if isinstance(output, torch.Tensor) else list(map(as_tensors, output))


def as_casts(raw):
    if isinstance(raw, torch.Tensor):
        return raw
    return Cast(*raw) if isinstance(raw[0], torch.Tensor) else list(map(as_casts, raw))


def nvfp4(x, **options):
    quantized = quantize_nvfp4(x, **options)
    return Cast(quantized.data, quantized.scales, quantized.global_scale)


def mxfp8(x, **options):
    quantized = quantize_mx(E4M3, x, **options)
    return Cast(quantized.data, quantized.scales)


def rht(x, transform=hadamard.hadamard_transform, **options):
    return [nvfp4(x, **options), nvfp4(transform(x.T), **options)]


@pytest.fixture
def eager(monkeypatch):
    """Compiling takes seconds a case. The published runs cover it."""
    monkeypatch.setattr(
        "narrowbench.harness.adapters.common.torch_compile.bind_compiled", lambda f, x: lambda: f(x)
    )


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("inputs", ["gaussian", "outliers"])
@pytest.mark.parametrize(
    ("op", "adapter", "case"),
    [
        *(("mx-cast", "mx_cast", {"mode": mode, "block_size": 32}) for mode in MODES),
        ("mx-cast", "mx_cast", {"mode": "dim1_mxfp4_rceil", "block_size": 128}),
        ("mx-cast", "mx_cast", {"mode": "dim0_mxfp8_floor", "block_size": 3}),
        ("fp8-quant", "fp8_quant", {"m": 1, "dtype": "fp16"}),
        ("nvfp4-quant", "nvfp4_eager", {"m": 130, "k": 80}),
        ("nvfp4-rht", "nvfp4_rht", {"rounding": "nearest", "m": 144}),
        ("nvfp4-rht", "nvfp4_rht", {"rounding": "stochastic"}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_plain_torch_casts_pass(bench, op, adapter, case, inputs):
    row = measure(bench, op, getattr(torch_casts, adapter), inputs=inputs, **case)
    assert (row.status, row.reason) == ("ok", None)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.slow
def test_the_emulated_nvfp4_gemm_adds_only_its_outputs_rounding(bench, dtype):
    row = measure(bench, "nvfp4-gemm", gemm.emulated_nvfp4, n=128, dtype=dtype)
    assert (row.status, row.reason) == ("ok", None)
    assert row.kernel_error == pytest.approx({"bf16": 0.00166, "fp16": 0.00021}[dtype], rel=0.05)
    assert row.format_error == pytest.approx(0.0952 * 2**0.5, rel=0.02)


def test_an_nvfp4_gemm_that_caches_its_operand_is_stale(bench):
    @Needs()
    def caching(inputs):
        a = inputs.a.dequantize()
        return Prepared(lambda: (a @ inputs.b.dequantize().T).bfloat16())

    assert_wrong(measure(bench, "nvfp4-gemm", caching, n=128), step="fresh-before")


@pytest.mark.parametrize("scales", ["float32", "pow2"])
@pytest.mark.slow
def test_a_layer_passes_whichever_way_it_quantises(bench, scales):
    def requantized(x, block):
        return casts.quantize_fp8_block(x, block=block, scales=scales).dequantize()

    def layer(inputs):
        weight = requantized(inputs.b.dequantize(), (128, 128))
        return (requantized(inputs.a, (1, 128)) @ weight.T).bfloat16()

    row = measure(bench, "fp8-linear", kernel(layer), n=256)
    assert (row.status, row.format_error) == ("ok", None)
    assert row.kernel_error == pytest.approx(0.00166, rel=0.03)


def one_code_off(cast):
    cast.data[200, 7] ^= 1
    return cast


def one_scale_off(cast):
    cast.scales.view(torch.uint8)[77, 3] += 1
    return cast


def nibbles_swapped(cast):
    return replace(cast, data=cast.data >> 4 | cast.data << 4)


def scales_left_swizzled(cast):
    return replace(cast, scales=swizzle(cast.scales).view(cast.scales.shape))


def signs_dropped(cast):
    return replace(cast, data=cast.data & 0x77)


def unwritten(cast):
    return replace(
        cast, scales=torch.full_like(cast.scales.view(torch.uint8), 255).view(cast.scales.dtype)
    )


def zeros(cast):
    return Cast(torch.zeros_like(cast.data), torch.zeros_like(cast.scales))


@pytest.mark.parametrize(
    ("spoil", "code", "fields"),
    [
        (one_code_off, "wrong-codes", {"count": 1, "total": 98304}),
        (one_scale_off, "wrong-scales", {"count": 1, "total": 6144}),
        (nibbles_swapped, "wrong-codes", {}),
        (scales_left_swizzled, "wrong-scales", {}),
        (signs_dropped, "wrong-codes", {}),
        (unwritten, "not-finite", {}),
        (zeros, "wrong-scales", {"count": 6144}),
        (
            lambda cast: replace(cast, data=unpack_nibbles(cast.data)),
            "wrong-form",
            {"what": "the data"},
        ),
    ],
)
def test_a_faulty_cast_is_wrong_and_has_no_time(bench, spoil, code, fields):
    row = measure(bench, "nvfp4-quant", kernel(lambda inputs: spoil(nvfp4(inputs.x))))
    assert_wrong(row, code, **fields)
    place = {one_code_off: "in row 200", one_scale_off: "in row 77"}.get(spoil, "")
    assert place in row.cause.fields.get("first", "")


def test_a_cast_that_is_cached_is_stale(bench):
    @Needs()
    def caching(inputs):
        cached = nvfp4(inputs.x)
        return Prepared(lambda: [cached.data.clone(), cached.scales.clone()], as_casts)

    assert_wrong(measure(bench, "nvfp4-quant", caching), step="fresh-before")


@pytest.mark.parametrize(("asked", "given"), [("rceil", "floor"), ("floor", "rceil")])
def test_one_scaling_does_not_pass_for_the_other(bench, asked, given):
    case = {"mode": f"dim0_mxfp8_{asked}", "block_size": 32}
    right = measure(bench, "mx-cast", kernel(lambda i: mxfp8(i.x, scaling=asked)), **case)
    wrong = measure(bench, "mx-cast", kernel(lambda i: mxfp8(i.x, scaling=given)), **case)
    assert (right.status, right.kernel_error) == ("ok", 0)
    assert_wrong(wrong, "wrong-scales")


def test_mx_ties_must_go_to_even(bench):
    def away_from_zero(inputs):
        nudged = mxfp8(inputs.x.float() * (1 + 2**-20))
        return replace(nudged, scales=mxfp8(inputs.x).scales)

    row = measure(bench, "mx-cast", kernel(away_from_zero), mode="dim0_mxfp8_floor", block_size=32)
    assert_wrong(row, "wrong-codes")


def test_a_cast_down_columns_must_really_transpose(bench):
    def lazy(inputs):
        cast = mxfp8(inputs.x, dim=1)
        return replace(cast, data=cast.data.T.contiguous().T)

    row = measure(bench, "mx-cast", kernel(lazy), mode="dim1_mxfp8_floor", block_size=32)
    assert_wrong(row, "scattered-blocks")


@pytest.mark.slow
def test_an_approximate_reciprocal_passes_although_it_flips_codes(bench):
    def approximate(error):
        return kernel(
            lambda inputs: nvfp4(inputs.x, global_scale=inputs.global_scale * (1 + error))
        )

    rows = [measure(bench, "nvfp4-quant", approximate(error)) for error in (2**-21, -(2**-21))]
    assert [row.status for row in rows] == ["ok", "ok"]
    assert max(row.kernel_error for row in rows) > 1e-3
    assert [row.notes for row in rows] == [["rounds ties not to even"]] * 2
    assert measure(bench, "nvfp4-quant", approximate(2**-9)).status == "wrong"


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_the_transform_may_be_rounded_to_bf16_or_not(bench, rounding, dtype):
    def cast(inputs):
        return rht(
            inputs.x, lambda x: hadamard.hadamard_transform(x).to(dtype), rounding=rounding, seed=7
        )

    row = measure(bench, "nvfp4-rht", kernel(cast), rounding=rounding)
    assert (row.status, row.reason) == ("ok", None)


@pytest.mark.parametrize(
    ("transform", "code"),
    [
        (lambda x: x, None),
        (lambda x: hadamard.hadamard_transform(x, inverse=True), None),
        (lambda x: hadamard.hadamard_transform(x) * 4, "wrong-global-scale"),
    ],
)
def test_another_transform_is_wrong(bench, transform, code):
    row = measure(bench, "nvfp4-rht", kernel(lambda i: rht(i.x, transform)), rounding="nearest")
    assert_wrong(row, code, output="columns")


def rounded_with(noise):
    """Stochastic rounding of the rows with this noise. The columns are right."""

    def cast(inputs):
        x = inputs.x
        rows, columns = rht(x, rounding="stochastic")
        scales = rows.scales.double().repeat_interleave(16, dim=1)
        values = torch.where(scales > 0, x.double() * rows.global_scale.double() / scales, 0)
        return [replace(rows, data=E2M1.encode(E2M1.round(values, noise(values)))), columns]

    return kernel(cast)


def uniform(values):
    generator = torch.Generator().manual_seed(1)
    return torch.rand(values.shape, generator=generator).to(values.device)


@pytest.mark.parametrize(
    "noise",
    [
        lambda values: None,
        torch.ones_like,
        lambda values: torch.full_like(values, 0.3),
        lambda values: uniform(values) * 0.9,
        lambda values: (uniform(values) + 0.05 * values.sign()).clamp_min(0),
    ],
    ids=["nearest", "truncated", "one draw", "short range", "toward minus infinity"],
)
def test_biased_stochastic_rounding_is_wrong(bench, noise):
    row = measure(bench, "nvfp4-rht", rounded_with(noise), rounding="stochastic")
    assert_wrong(row, "biased-rounding", output="rows")


@pytest.mark.slow
def test_eight_random_bits_are_enough(bench):
    adapter = rounded_with(lambda values: (uniform(values) * 256).floor() / 256)
    row = measure(bench, "nvfp4-rht", adapter, rounding="stochastic")
    assert (row.status, row.kernel_error) == ("ok", 0)


def test_stochastic_rounding_must_go_to_a_neighbour_and_is_not_nearest(bench):
    def jumps(inputs):
        rows, columns = rht(inputs.x, rounding="stochastic")
        codes = unpack_nibbles(rows.data)
        codes[5, 5] ^= 4
        return [replace(rows, data=pack_nibbles(codes)), columns]

    assert_wrong(measure(bench, "nvfp4-rht", kernel(jumps), rounding="stochastic"), count=1)
    stochastic = kernel(lambda inputs: rht(inputs.x, rounding="stochastic"))
    assert_wrong(measure(bench, "nvfp4-rht", stochastic, rounding="nearest"), "wrong-codes")


def test_libraries_may_store_any_scale_for_a_zero_block_and_raise_a_tiny_one():
    x = torch.zeros(1, 48)
    x[0, 0], x[0, 16] = 6 * 448, 6 * 2.0**-8
    right = nvfp4(x)
    judge = CastJudge(x, NVFP4, quantize_nvfp4(x).dequantize())
    assert default_global_scale(x) == 1

    def with_scales(*scales, code):
        data = right.data.clone()
        data[0, 8] = code
        return Cast(data, torch.tensor([scales]).to(torch.float8_e4m3fn))

    assert judge(with_scales(448, 2.0**-6, 1, code=3)).whole == 0
    with pytest.raises(WrongResultError, match="1 of 3 scales"):
        judge(with_scales(448, 2.0**-5, 1, code=2))


@pytest.mark.parametrize(
    ("op", "case", "expected"),
    [
        # 16384 x 16384 gives 813694976.
        ("mx-cast", {"mode": "dim0_mxfp8_floor", "block_size": 32}, 813694976 // 128**2),
        ("mx-cast", {"mode": "dim0_dim1", "block_size": 32}, 16384 * 6 + 2 * 1024),
        ("nvfp4-quant", {}, 32768 + 4 + 8192 + 1024),
        ("nvfp4-rht", {"rounding": "nearest"}, 2 * 32768 + 2 * (8192 + 1024)),
        ("fp8-quant", {}, 32768 + 16384 + 512),
    ],
)
def test_bytes_are_the_least_traffic_that_the_work_needs(op, case, expected):
    assert OPERATIONS[op].build({"m": 128, "k": 128} | case, CPU).bytes_moved == expected


def test_a_shape_that_the_format_cannot_hold_is_unsupported(bench):
    row = measure(bench, "mx-cast", torch_casts.mx_cast, m=100, mode="dim1", block_size=32)
    assert row.status == "unsupported"
    assert row.cause == Reason.of("not-a-multiple", axis="M", needed=32, found=100)


def test_a_lifted_gate_is_recorded_and_an_empty_kernel_behind_it_is_wrong(bench):
    empty = Needs(min_capability=(99, 0))(
        lambda inputs: Prepared(lambda: as_tensors(unwritten(nvfp4(inputs.x))), as_casts)
    )
    assert measure(bench, "nvfp4-quant", empty).status == "unsupported"
    row = measure(bench, "nvfp4-quant", empty, lift_gates=True)
    assert (row.status, row.samples_us) == ("wrong", [])
    assert row.notes[0].startswith("hardware gate lifted: needs compute capability 99.0")


def test_mode_names():
    assert MX_MODES["dim0_dim1"] == CastMode((0, 1))
    assert MX_MODES["dim1_mxfp8_rceil"] == CastMode((1,), "mxfp8", "rceil")
