import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import narrowbench
from narrowbench.harness.base.inputs import gaussian

CPU = torch.device("cpu")


def oracle(x, block, scales):
    """The definition, block by block, with ml_dtypes doing the rounding."""
    x, decoded = x.float().numpy(), np.empty(x.shape, np.float32)
    for row in range(0, x.shape[0], block[0]):
        for column in range(0, x.shape[1], block[1]):
            where = np.s_[row : row + block[0], column : column + block[1]]
            scale = max(np.abs(x[where]).max() / np.float32(448), np.float32(2.0**-126))
            if scales == "pow2":
                scale = np.float32(2.0 ** np.ceil(np.log2(np.float64(scale))))
            codes = np.clip(x[where] / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn)
            decoded[where] = codes.astype(np.float32) * scale
    return torch.from_numpy(decoded)


def test_a_shape_that_is_no_multiple_of_the_block():
    x = torch.ones(576, 2048)
    x[512:] = 4
    quantized = narrowbench.quantize(x, "fp8-block", block=(128, 128))
    expected = torch.full((5, 16), 1 / 448)
    expected[-1] = 4 / 448
    assert torch.equal(quantized.scales, expected)
    assert quantized.data.shape == (576, 2048)
    assert torch.equal(quantized.dequantize(), x)


@given(
    shape=st.tuples(st.integers(1, 140), st.integers(1, 300)),
    block=st.sampled_from([(1, 128), (128, 128), (3, 7)]),
    exponent=st.integers(-145, 120),
    scales=st.sampled_from(["float32", "pow2"]),
)
def test_any_shape_and_magnitude_matches_the_oracle(shape, block, exponent, scales):
    x = (gaussian(*shape, "test", CPU).double() * 2.0**exponent).float()
    quantized = narrowbench.quantize(x, "fp8-block", block=block, scales=scales)
    assert torch.equal(quantized.dequantize(), oracle(x, block, scales))


def test_every_bf16_value_in_range_rounds_as_the_oracle_does(bench):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    values = values[values.abs() <= 448]
    x = torch.stack([values, torch.full_like(values, 448)], dim=1)
    decoded = narrowbench.quantize(x.to(bench.device), "fp8-block").dequantize().cpu()
    expected = values.float().numpy().astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert torch.equal(decoded[:, 0], torch.from_numpy(expected))


def test_power_of_two_scales_round_up_only_when_they_must():
    x = torch.tensor([[448.0], [448.1], [224.0], [1.0]])
    scales = narrowbench.quantize(x, "fp8-block", scales="pow2").scales
    assert scales.flatten().tolist() == [1, 2, 0.5, 2**-8]


@pytest.mark.parametrize("scales", ["float32", "pow2"])
def test_zero_nan_and_infinite_blocks_leave_their_neighbours_alone(bench, scales):
    x = torch.tensor(
        [[0, 0], [1, float("nan")], [float("-inf"), 1], [448, -2]], device=bench.device
    )
    decoded = narrowbench.quantize(x, "fp8-block", scales=scales).dequantize()
    assert decoded[[0, 3]].tolist() == [[0, 0], [448, -2]]
    assert decoded[1:3].isnan().all()


def test_views_quantize_as_their_copies_and_the_input_is_untouched():
    x = gaussian(256, 256, "test", CPU).float()
    before = x.clone()
    for view in (x.T, x[:, :128], x):
        found, expected = (narrowbench.quantize(t, "fp8-block") for t in (view, view.contiguous()))
        assert torch.equal(found.dequantize(), expected.dequantize())
    assert torch.equal(x, before)


def test_an_empty_matrix_stays_empty():
    assert narrowbench.quantize(torch.ones(0, 200), "fp8-block").dequantize().shape == (0, 200)


@pytest.mark.parametrize(
    ("x", "format", "options", "message"),
    [
        (torch.ones(2, 2), "int4", {}, "unknown format 'int4'"),
        (torch.ones(2), "fp8-block", {}, "must be a matrix"),
        (torch.ones(2, 2).long(), "fp8-block", {}, "not torch.int64"),
        (np.ones((2, 2)), "fp8-block", {}, "not ndarray"),
        (torch.ones(2, 2), "fp8-block", {"block": 128}, "two positive integers"),
        (torch.ones(2, 2), "fp8-block", {"block": (0, 128)}, "two positive integers"),
        (torch.ones(2, 2), "fp8-block", {"scales": "e8m0"}, "'float32' or 'pow2'"),
    ],
)
def test_bad_arguments_are_named(x, format, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        narrowbench.quantize(x, format, **options)
