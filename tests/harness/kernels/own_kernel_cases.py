"""Checks of our own kernels. test_own_kernels.py runs them on a GPU, or in Triton's interpreter."""

import math

import pytest
import torch
from triton.runtime import interpreter

import narrowbench
from narrowbench.harness.adapters.torch import own_kernels
from narrowbench.harness.base.inputs import gaussian, with_outliers
from narrowbench.harness.formats import hadamard, quantize
from narrowbench.harness.formats.layouts import swizzle
from narrowbench.harness.kernels import fp8, gemm, mx, nvfp4, rht
from narrowbench.harness.kernels.launch import KernelTile
from narrowbench.harness.operations import OPERATIONS

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
on_gpu = pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU")
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def as_bytes(x):
    return x.contiguous().view(torch.uint8).flatten()


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(as_bytes(ours), as_bytes(theirs))


def every_value(dtype):
    """Each finite value, among its neighbours and then among strangers, and a ragged edge."""
    values = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(dtype)
    values = torch.where(values.isfinite(), values, 0)
    shuffled = values[torch.arange(2**16, device=DEVICE) * 37 % 2**16]
    tail = with_outliers(32, 256, "a", DEVICE).to(dtype).flatten()
    return torch.cat([values, shuffled, tail]).view(-1, 256)


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter's time goes by the number of programs. A GPU gets the real tiles."""
    if DEVICE.type == "cpu":
        tile = KernelTile(128, 256, 4, group=2, span=16)
        monkeypatch.setattr(mx, "TILES", dict.fromkeys(mx.TILES, tile))
        for module in (fp8, nvfp4, rht):
            for name in (name for name in vars(module) if name.endswith("TILE")):
                monkeypatch.setattr(module, name, tile)


@pytest.fixture(autouse=True)
def patched_once(monkeypatch):
    """At every call, the interpreter patches the whole language. Once in a launch is enough."""
    if DEVICE.type == "cuda":
        return
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture(params=["SMALL_TILE", "LARGE_TILE"][: 1 + (DEVICE.type == "cuda")])
def each_tile(request, monkeypatch):
    monkeypatch.setattr(nvfp4, "SMALL_TILE", getattr(nvfp4, request.param))


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize(
    ("format", "scaling", "dtype"),
    [
        ("mxfp8", "floor", torch.bfloat16),
        ("mxfp8", "rceil", torch.float16),
        ("mxfp4", "floor", torch.float16),
        ("mxfp4", "rceil", torch.bfloat16),
    ],
)
def test_mx_casts_give_the_references_bytes(format, scaling, dtype, dims):
    x = every_value(dtype).view(-1, 32 * 17)[:224].contiguous()
    for dim, found in zip(dims, mx.cast_mx(x, format, scaling=scaling, dims=dims), strict=True):
        expected = quantize(x, format, scaling=scaling, dim=dim)
        assert_same(found, (expected.data, expected.scales))


@both_dtypes
def test_fp8_gives_the_references_bytes(dtype):
    x = every_value(dtype).view(-1, 128 * 17)[:63]
    expected = quantize(x, "fp8-block")
    data, scales = fp8.cast_fp8(x)
    assert_same((data, scales), (expected.data, expected.scales))
    assert scales.stride() == (1, 64)


@pytest.mark.usefixtures("each_tile")
@both_dtypes
@pytest.mark.parametrize("g", [1.0, 336.0, 2688 / 4.3125, 2688 / 5.0, 2688 / 11, 1000 / 3, 0.7])
def test_nvfp4_gives_the_references_bytes_even_on_near_ties(dtype, g):
    x = torch.cat(
        [gaussian(130, 272, "a", DEVICE).float() * 1.001, with_outliers(20, 272, "a", DEVICE)]
    )
    x = x.to(dtype)
    expected = quantize(x, "nvfp4", global_scale=g)
    data, scales = nvfp4.cast_nvfp4(x, torch.tensor([g], device=DEVICE))
    # The padding is compared too. Zero has two codes.
    assert_same([scales], [swizzle(expected.scales)])
    assert torch.equal(
        type(expected)(data, expected.scales, expected.global_scale, 272).dequantize(),
        expected.dequantize(),
    )


def every_pair(dtype, size, exponent):
    """Blocks in which each mantissa of an amax meets each value of the four binades below it."""
    count = {torch.bfloat16: 128, torch.float16: 1024}[dtype]
    mantissas = 1 + torch.arange(count, device=DEVICE) / count
    values = torch.cat([mantissas / 2**binade for binade in range(1, 5)]).view(-1, size // 2)
    blocks = values.repeat(count, 1, 2)
    blocks[:, :, size // 2 :] = -mantissas[:, None, None]
    return (blocks.flatten(1) * 2.0**exponent).to(dtype)


@on_gpu
@pytest.mark.parametrize(
    ("dtype", "exponent"), [(torch.float16, 0), *((torch.bfloat16, e) for e in (0, -110, 110))]
)
def test_approximate_reciprocals_round_no_pair_of_mantissas_wrongly(dtype, exponent):
    x = every_pair(dtype, 128, exponent)
    expected = quantize(x, "fp8-block")
    assert_same(fp8.cast_fp8(x), (expected.data, expected.scales))
    x = every_pair(dtype, 16, exponent)
    for mantissa in range(128, 256):
        g = torch.tensor([2688 / mantissa * 2.0 ** (5 - exponent)], device=DEVICE)
        expected = quantize(x, "nvfp4", global_scale=g.item())
        assert_same(nvfp4.cast_nvfp4(x, g), (expected.data, swizzle(expected.scales)))


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_block_that_is_not_finite_spoils_only_itself_and_zeros_stay_zeros(bad):
    x = torch.ones(32, 384, dtype=torch.bfloat16, device=DEVICE)
    x[:, 256:], x[5, 7] = 0, bad
    for dim, (_, scales) in enumerate(mx.cast_mx(x, "mxfp8", scaling="rceil", dims=(0, 1))):
        assert_same([scales], [quantize(x, "mxfp8", scaling="rceil", dim=dim).scales])
    data, scales = fp8.cast_fp8(x)
    decoded, expected = data.float() * scales.repeat_interleave(128, 1), quantize(x, "fp8-block")
    torch.testing.assert_close(decoded, expected.dequantize(), rtol=0, atol=0, equal_nan=True)
    (_, row_scales, amax), (_, column_scales, _) = rht.cast_nvfp4_rht(x)
    assert amax == 1
    for found, source in ((row_scales, x), (column_scales, hadamard.hadamard_transform(x.T))):
        wanted = as_bytes(swizzle(quantize(source, "nvfp4").scales))
        assert torch.equal(as_bytes(found), torch.where(wanted == 0xFF, 0x7F, wanted))


def judged(op, adapter, **case):
    problem = OPERATIONS[op].build(case, DEVICE)
    kernel = adapter.prepare(problem.inputs)
    return problem.judge(kernel.decode(kernel.run()))


@pytest.mark.parametrize("inputs", ["gaussian", "outliers"])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_the_training_cast_passes_the_check(rounding, inputs):
    found = judged(
        "nvfp4-rht", own_kernels.nvfp4_rht, m=272, k=336, rounding=rounding, inputs=inputs
    )
    assert found.whole < 0.003


def test_seeds_give_unrelated_roundings():
    x = gaussian(128, 128, "a", DEVICE)
    first, again, second = (rht.cast_nvfp4_rht(x, seed=seed) for seed in (1, 1, 2))
    for output in (0, 1):
        assert torch.equal(first[output][0], again[output][0])
        assert (first[output][0] != second[output][0]).float().mean() > 0.4


GEMM_TILES = [(rows - 3, warps) for rows, choices in gemm.WARPS.items() for warps in choices]
GEMM_TILES = GEMM_TILES if DEVICE.type == "cuda" else [(1, 16), (17, 4)]


@pytest.mark.parametrize(("m", "warps"), [*GEMM_TILES, (gemm.FUSED_ROWS, 8), (129, 4)])
@pytest.mark.parametrize("k", [1040, 4224 if DEVICE.type == "cuda" else 16])
def test_the_gemm_passes_the_check(monkeypatch, m, warps, k):
    monkeypatch.setattr(gemm, "WARPS", dict.fromkeys(gemm.WARPS, (warps,)))
    # The interpreter truncates to BF16.
    for dtype in ("fp16", "bf16") if DEVICE.type == "cuda" else ("fp16",):
        found = judged(
            "nvfp4-gemm", own_kernels.nvfp4_gemm, m=m, n=200, k=k, dtype=dtype, inputs="outliers"
        )
        assert found.whole < {"fp16": 0.0004, "bf16": 0.0025}[dtype]


def cast(x):
    g = (2688 / x.nan_to_num().abs().max().float()).reshape(1)
    return *narrowbench.cast_nvfp4(x, g), g


@pytest.mark.parametrize("m", [3, 130])
def test_the_public_cast_feeds_the_public_gemm_and_nan_reaches_the_output(m):
    a, b = gaussian(m, 256, "a", DEVICE), gaussian(40, 256, "b", DEVICE)
    a[1, 200], b[7, 3] = math.nan, math.nan
    (*a_parts, a_g), (*b_parts, b_g) = cast(a), cast(b)
    found = narrowbench.gemm_nvfp4(*a_parts, *b_parts, 1 / (a_g * b_g).item(), dtype=torch.float16)

    a, b = (quantize(x, "nvfp4", global_scale=g.item()) for x, g in ((a, a_g), (b, b_g)))
    assert found.isnan().sum() == 40 + m - 1
    expected = a.dequantize() @ b.dequantize().T
    torch.testing.assert_close(found.float(), expected, rtol=2**-10, atol=1e-4, equal_nan=True)


def test_the_public_functions_name_what_is_wrong_with_their_arguments():
    x = torch.ones(32, 64, dtype=torch.bfloat16, device=DEVICE)
    data, scales, _ = cast(x)
    narrow = cast(x[:, :32].contiguous())[:2]
    for call, message in [
        (lambda: narrowbench.cast_mx(x, "mxfp6"), "format must be 'mxfp8' or 'mxfp4', not 'mxfp6'"),
        (lambda: narrowbench.cast_mx(x, "mxfp8", scaling="ceil"), "scaling must be"),
        (lambda: narrowbench.cast_mx(x, "mxfp8", dims=(2,)), "dims must be"),
        (lambda: narrowbench.cast_fp8(x), "K must be a multiple of 128"),
        (lambda: narrowbench.cast_nvfp4(x, 2.0), "tensor of one float32"),
        (lambda: narrowbench.cast_nvfp4(x, torch.ones(1, device="meta")), "on one device"),
        (lambda: narrowbench.cast_nvfp4_rht(x.half()), "must be BF16"),
        (lambda: narrowbench.cast_nvfp4_rht(x, seed=-1), "seed must be from 0"),
        (lambda: narrowbench.gemm_nvfp4(data, scales[:32], data, scales, 1), "must be swizzled"),
        (lambda: narrowbench.gemm_nvfp4(data, scales, *narrow, 1), "K is 64 in a, but 32 in b"),
        (lambda: narrowbench.gemm_nvfp4(x, scales, data, scales, 1), "a must be a uint8 matrix"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(32, 64), "BF16 or FP16 matrix"),
        (torch.ones(64, 32).bfloat16().T, "contiguous"),
        (torch.ones(32 * 64 + 1).bfloat16()[1:].view(32, 64), "aligned"),
        (torch.ones(32, 48).bfloat16(), "K must be a multiple of 32"),
        (torch.ones(0, 64).bfloat16(), "it is 0"),
    ],
)
def test_what_a_kernel_cannot_take_is_refused(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mx.cast_mx(x, "mxfp8", scaling="floor", dims=(0,))


@on_gpu
def test_the_last_rows_past_two_to_the_31_elements():
    x = gaussian(128, 4096, "a", DEVICE).repeat(4097, 1)
    x[-128:] = gaussian(128, 4096, "b", DEVICE)
    last, g = x[-128:].clone(), torch.tensor([600.0], device=DEVICE)

    def ends(parts, transposed=False):
        return [
            part[:, -(part.shape[1] // 4097) :] if transposed else part[-128:] for part in parts
        ]

    assert_same(ends(fp8.cast_fp8(x)), fp8.cast_fp8(last))
    assert_same(ends(nvfp4.cast_nvfp4(x, g)), nvfp4.cast_nvfp4(last, g))
    large, small = (mx.cast_mx(y, "mxfp8", scaling="floor", dims=(0, 1)) for y in (x, last))
    assert_same(ends(large[0]) + ends(large[1], True), small[0] + small[1])
    large, small = (rht.cast_nvfp4_rht(y) for y in (x, x[-256:].clone()))
    assert_same(ends(large[0][:2]), ends(small[0][:2]))
    assert_same([large[1][0][:, -64:]], [small[1][0][:, -64:]])
