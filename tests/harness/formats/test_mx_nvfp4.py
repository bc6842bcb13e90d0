import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from narrowbench import quantize
from narrowbench.harness.base.inputs import gaussian
from narrowbench.harness.formats.hadamard import hadamard_transform
from narrowbench.harness.formats.layouts import pack_nibbles, swizzle, unpack_nibbles, unswizzle
from tests.support import exact

CPU = torch.device("cpu")
MX = [(name, {"scaling": scaling}) for name in ("mxfp8", "mxfp4") for scaling in ("floor", "rceil")]
FORMATS = [*MX, ("nvfp4", {})]
every_format = pytest.mark.parametrize(("name", "options"), FORMATS)
every_mx_format = pytest.mark.parametrize(("name", "options"), MX)


def block(values, size=32):
    return torch.tensor([[*values, *[0.0] * (size - len(values))]])


def finite_bf16():
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    return values[values.isfinite()]


def with_ml_dtypes(values, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(values, -largest, largest).astype(dtype).astype(np.float64)


@every_mx_format
@pytest.mark.parametrize("ratio", [1, 3, 100, 2**15])
def test_mx_matches_ml_dtypes_on_every_bf16_value(bench, name, options, ratio):
    """Each value sets its block's scale, or sits beside a larger one that does."""
    values = finite_bf16().float()
    x = torch.stack([values, (values * ratio).nan_to_num()], dim=1)
    dtype, power, top = {
        "mxfp8": (ml_dtypes.float8_e4m3fn, 8, 448),
        "mxfp4": (ml_dtypes.float4_e2m1fn, 2, 6),
    }[name]
    wide = x.double().numpy()
    amax = np.abs(wide).max(axis=1, keepdims=True).clip(min=1e-60)
    is_floor = options["scaling"] == "floor"
    exponent = np.floor(np.log2(amax)) - power if is_floor else np.ceil(np.log2(amax / top))
    scale = 2.0 ** exponent.clip(-127, 127)
    expected = torch.from_numpy(with_ml_dtypes(wide / scale, dtype) * scale).float()
    assert torch.equal(quantize(x.to(bench.device), name, **options).dequantize().cpu(), expected)


@pytest.mark.parametrize("companion", [0, 6, 2688])
@pytest.mark.parametrize("g", [1.0, 336.0, 2.0**-100, 2.0**120])
def test_nvfp4_matches_ml_dtypes_on_every_bf16_value(bench, companion, g):
    values = finite_bf16().float()
    x = torch.stack([values, torch.full_like(values, companion / g)], dim=1)
    wide = x.double().numpy() * g
    scale = with_ml_dtypes(np.abs(wide).max(axis=1, keepdims=True) / 6, ml_dtypes.float8_e4m3fn)
    codes = with_ml_dtypes(wide / np.where(scale > 0, scale, np.inf), ml_dtypes.float4_e2m1fn)
    found = quantize(x.to(bench.device), "nvfp4", global_scale=g).dequantize().cpu()
    assert torch.equal(found, torch.from_numpy(codes * scale / g).float())


@st.composite
def awkward_blocks(draw):
    """Float32 values on, or one step from, ties and exponent boundaries, subnormals included."""
    exponent, values = draw(st.integers(-149, 127)), []
    for _ in range(draw(st.integers(1, 16))):
        mantissa = draw(st.sampled_from([1, 1.0625, 1.25, 1.5, 1.75, 1.8125]) | st.floats(1, 1.99))
        value = np.float32(math.ldexp(mantissa, exponent - draw(st.integers(0, 18))))
        towards = draw(st.sampled_from([value, np.float32(0), np.float32(np.inf)]))
        values.append(float(np.nextafter(value, towards)) * draw(st.sampled_from([1, -1])))
    return values


@every_mx_format
@given(values=awkward_blocks())
def test_mx_is_exact_over_the_float32_range(name, options, values):
    grid = exact.E4M3 if name == "mxfp8" else exact.E2M1
    found = quantize(torch.tensor([values]), name, **options).dequantize()
    assert found[0].tolist() == exact.mx(values, grid, options["scaling"])


@given(values=awkward_blocks(), headroom=st.sampled_from([1, 0.3, 1e-3, 1e-5, 7]))
def test_nvfp4_is_exact_over_the_float32_range(values, headroom):
    x = torch.tensor([values])
    g = float(np.float32(min(quantize(x, "nvfp4").global_scale.item() * headroom, 3e38)))
    assert quantize(x, "nvfp4", global_scale=g).dequantize()[0].tolist() == exact.nvfp4(values, g)


def test_nvfp4_does_not_round_twice():
    # The product is a hair above the tie at 2.5. Rounded to float32 first, it would go down to 2.
    x, g = 2.5 - 2**-21, 1 + 2**-22
    assert np.float32(x) * np.float32(g) == 2.5 < x * g
    assert quantize(block([x, 6]), "nvfp4", global_scale=g).data[0, 0] & 0xF == 5


@every_format
def test_zero_blocks_decode_to_zeros_with_finite_scales(name, options):
    for x in (torch.cat([block([]), block([6, -3])], dim=1), torch.zeros(2, 64)):
        assert torch.equal(quantize(x, name, **options).dequantize(), x)
    assert quantize(torch.zeros(2, 64), "nvfp4").global_scale == 1


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@every_format
def test_nan_spoils_its_own_block_from_any_position(bench, name, options, poison):
    size = 16 if name == "nvfp4" else 32
    x = torch.ones(size, 2 * size).fill_diagonal_(poison).to(bench.device)
    quantized = quantize(x, name, **options)
    assert quantized.dequantize()[:, :size].isnan().all()
    assert (quantized.dequantize()[:, size:] == 1).all()
    assert name == "nvfp4" or (quantized.scales[:, 0] == 255).all()


@pytest.mark.parametrize(
    ("name", "options", "values", "scale_byte", "decoded"),
    [
        ("mxfp8", {"scaling": "floor"}, [500, 1], 127, [448, 1]),
        ("mxfp8", {"scaling": "rceil"}, [500, 1], 128, [512, 1]),
        ("nvfp4", {"global_scale": 1}, [6000, 1000], 0x7E, [2688, 896]),
    ],
)
def test_large_values_saturate(name, options, values, scale_byte, decoded):
    quantized = quantize(block(values), name, **options)
    assert quantized.scales.view(torch.uint8)[0, 0] == scale_byte
    assert quantized.dequantize()[0, :2].tolist() == decoded


def test_e2m1_ties_go_to_even():
    ties, rounded = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], [0, 1, 1, 2, 2, 4, 4, 6]
    quantized = quantize(block([*ties, *(-tie for tie in ties)], 16), "nvfp4", global_scale=1)
    assert quantized.dequantize()[0].tolist() == [*rounded, *(-value for value in rounded)]
    assert bytes(quantized.data[0].tolist()).hex(" ") == "20 42 64 76 a8 ca ec fe"


def test_the_global_scale_comes_from_the_largest_magnitude():
    quantized = quantize(block([-8, 1]), "nvfp4")
    assert quantized.global_scale == 336
    assert quantized.dequantize()[0, :2].tolist() == [-8, pytest.approx(4 / 3)]


@every_format
def test_views_give_the_bytes_of_their_copies(name, options):
    x = gaussian(256, 256, "test", CPU)
    for view in (x.T, x[:, :128]):
        found, expected = (quantize(item, name, **options) for item in (view, view.contiguous()))
        for part in ("data", "scales"):
            first, second = (getattr(item, part).view(torch.uint8) for item in (found, expected))
            assert torch.equal(first, second)


def test_swizzled_scales_are_padded_with_zeros():
    scales = quantize(gaussian(130, 80, "test", CPU), "nvfp4").scales
    flat, linear = swizzle(scales).view(torch.uint8), scales.view(torch.uint8)
    assert (scales.shape, flat.shape, (flat == 0).sum()) == ((130, 5), (2048,), 1398)
    assert torch.equal(flat[[16, 4, 512, 1552]], linear[[1, 32, 0, 129], [0, 0, 4, 4]])


@given(rows=st.integers(1, 300), columns=st.integers(1, 11))
def test_layouts_follow_their_formulae_and_invert(rows, columns):
    scales = gaussian(rows, columns, "test", CPU).view(torch.uint8)[:, ::2].contiguous()
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    tile = r // 128 * math.ceil(columns / 4) + c // 4
    assert torch.equal(
        swizzle(scales)[tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4], scales
    )
    assert torch.equal(unswizzle(swizzle(scales), rows, columns), scales)
    assert torch.equal(unpack_nibbles(pack_nibbles(scales & 0xF))[:, :columns], scales & 0xF)


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        (*case, error)
        for case, error in zip(FORMATS, [0.0293, 0.0267, 0.1148, 0.1154, 0.0952], strict=True)
    ],
)
def test_gaussian_format_errors_agree_with_torchaos(name, options, error):
    x = gaussian(1024, 1024, "a", CPU).float()
    found = (quantize(x, name, **options).dequantize() - x).norm() / x.norm()
    assert found == pytest.approx(error, abs=0.001)


def test_dim_1_runs_down_columns_and_the_block_size_can_change():
    x = torch.tensor([[1.0, 1024.0], [1.0, 1.0], [1024.0, 1.0]])
    for options, expected in (
        ({}, [[0, 1024], [1, 1], [1024, 0]]),
        ({"dim": 1}, [[0, 1024], [0, 0], [1024, 0]]),
        ({"dim": 1, "block_size": 2}, [[1, 1024], [1, 0], [1024, 1]]),
    ):
        assert quantize(x, "mxfp4", **options).dequantize().tolist() == expected


@every_format
@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (3, 45)])
def test_empty_and_ragged_matrices_keep_their_shape(name, options, shape):
    x = torch.full(shape, 6.0)
    assert torch.equal(quantize(x, name, **options).dequantize(), x)


def test_stochastic_rounding_picks_a_neighbour_without_bias(bench):
    values = [6, 0.1, -0.6, 1.25, 2.9, -3.2, 5, 4, 0, 1.5]
    neighbours = [{6}, {0, 0.5}, {-1, -0.5}, {1, 1.5}, {2, 3}, {-4, -3}, {4, 6}, {4}, {0}, {1.5}]
    x = block(values, 16).repeat(40_000, 1).to(bench.device)
    first, again, other = (
        quantize(x, "nvfp4", global_scale=1, rounding="stochastic", seed=seed).dequantize()[:, :10]
        for seed in (1, 1, 2)
    )
    assert [set(column.unique().tolist()) for column in first.T] == neighbours
    for column, value, options in zip(first.T, values, neighbours, strict=True):
        variance = (max(options) - value) * (value - min(options))
        assert abs(column.double().mean() - value) <= 4 * math.sqrt(variance / len(column))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_the_hadamard_transform_is_its_matrix_and_inverts(bench):
    signs = [1 if sign == "+" else -1 for sign in "+++-+------+-+--"]
    rows = [[signs[i] * (-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)]
    x = gaussian(48, 64, "test", bench.device)
    expected = (x.T.double().reshape(-1, 16) @ x.new_tensor(rows).double()).float().view(64, 48)
    assert torch.equal(hadamard_transform(x.T), expected)
    torch.testing.assert_close(hadamard_transform(expected, inverse=True), x.T.float())
    with pytest.raises(ValueError, match="multiple of 16, not 40"):
        hadamard_transform(x[:, :40])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mxfp8", {"scaling": "ceil"}, "'floor' or 'rceil'"),
        ("mxfp8", {"dim": -1}, "blocks along rows"),
        ("mxfp4", {"block_size": 0}, "positive integer"),
        ("mxfp4", {"block": 32}, "no option 'block'; it takes scaling, dim, block_size"),
        ("nvfp4", {"global_scale": 0}, "positive, finite"),
        ("nvfp4", {"global_scale": 1e300}, "positive, finite"),
        ("nvfp4", {"global_scale": torch.ones(2)}, "one positive"),
        ("nvfp4", {"rounding": "up"}, "'nearest' or 'stochastic'"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantize(torch.ones(2, 32), name, **options)
