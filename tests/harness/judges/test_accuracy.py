import math
from dataclasses import astuple

import pytest
import torch

from narrowbench.harness.base.inputs import gaussian
from narrowbench.harness.judges import accuracy
from narrowbench.harness.judges.dense import EXACT, ROUNDING
from narrowbench.harness.records import sketch

CPU = torch.device("cpu")


def test_errors_follow_their_definitions_and_change_neither_tensor(bench):
    reference = torch.tensor([[2.0, 2, 2, 2], [0, 0, -6, 8], [0, 0, 0, 0]], device=bench.device)
    output = torch.tensor([[2.0, 2, 2, 2], [-3, 0, -6, 12], [0, 0, 0, 0]], device=bench.device)
    before = torch.stack([output, reference])
    # The second row's RMS is 5. So its first element is off by 3/5, and its last by 4/8.
    assert astuple(accuracy.errors(output, reference)) == pytest.approx((5 / 116**0.5, 0.5, 0.6))
    assert torch.equal(torch.stack([output, reference]), before)


@pytest.mark.parametrize("row", [0, 17, 39])
@pytest.mark.parametrize("fault", [3, -3, math.nan, math.inf, -math.inf])
def test_one_bad_element_is_found_in_any_chunk(bench, monkeypatch, row, fault):
    monkeypatch.setattr("narrowbench.harness.base.inputs._CHUNK_ELEMENTS", 16 * 5000)
    reference = torch.ones(40, 5000, device=bench.device)
    output = reference.bfloat16()
    output[row, 4321] += fault
    assert accuracy.errors(output, reference).element == pytest.approx(abs(fault), nan_ok=True)


@pytest.mark.parametrize("stray", [1, -1e-30, 2**-149])
def test_where_the_reference_is_zero_only_zero_is_right(bench, stray):
    reference = torch.zeros(3, 8, device=bench.device)
    output = -reference
    assert accuracy.errors(output, reference) == EXACT
    output[1, 2] = stray
    assert accuracy.errors(output, reference).excess_over(ROUNDING[torch.bfloat16])


def test_calc_diff_is_deepgemms_measure():
    x = gaussian(64, 512, "a", CPU)
    y = (x + 0.03 * gaussian(64, 512, "b", CPU)).double()
    expected = 1 - 2 * (x * y).sum() / (x.double().square().sum() + y.square().sum())
    assert accuracy.calc_diff(x, y.float()) == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("changed", [1, 40, 2000])
def test_sketches_estimate_calc_diff_however_sparse_the_difference(changed):
    reference = gaussian(300, 333, "a", CPU).float() * 1.001
    first = reference.bfloat16()
    second = first.clone()
    second.view(-1)[:: second.numel() // changed] *= 1.01
    own, other = (accuracy.residual_sketch(output, reference) for output in (first, second))
    assert sketch.calc_diff(own, own) == 0
    exact = accuracy.calc_diff(first, second)
    assert sketch.calc_diff(own, other) == pytest.approx(exact, rel=3 * 0.09)
