import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from narrowbench.harness.base.inputs import digest, gaussian
from narrowbench.harness.operations import OPERATIONS

CPU = torch.device("cpu")


def test_inputs_are_standard_normal_and_uncorrelated():
    x, y = (gaussian(1024, 1024, stream, CPU).float() for stream in "ab")
    assert x.mean().abs() < 0.004
    assert x.std() == pytest.approx(1, abs=0.004)
    assert (x**4).mean() == pytest.approx(3, abs=0.04)
    assert (x * y).mean().abs() < 0.004
    # Dependent rows or columns would widen the spectrum past that of a random matrix.
    assert torch.linalg.matrix_norm(x, ord=2) == pytest.approx(2 * 1024**0.5, rel=0.02)


def test_inputs_do_not_depend_on_torchs_generator_or_on_chunking(monkeypatch):
    whole = gaussian(300, 500, "a", CPU)
    torch.manual_seed(1)
    monkeypatch.setattr("narrowbench.harness.base.inputs._CHUNK_ELEMENTS", 4096)
    assert torch.equal(gaussian(300, 500, "a", CPU), whole)


@pytest.mark.parametrize("scales", ["float32", "pow2"])
def test_every_device_builds_the_same_bits(gpu_bench, scales):
    case = {"m": 130, "n": 576, "k": 2000, "scales": scales}
    problems = [OPERATIONS["fp8-gemm"].build(case, device) for device in (CPU, gpu_bench.device)]
    assert digest(*problems[0].operands) == digest(*problems[1].operands)


@given(index=st.integers(0, 9999), bit=st.integers(0, 7))
def test_one_flipped_bit_changes_the_digest(index, bit):
    data = gaussian(50, 100, "a", CPU).view(torch.uint8)
    changed = data.clone()
    changed.view(-1)[index] ^= 1 << bit
    assert digest(changed) != digest(data)


def test_the_digest_covers_shape_type_and_order():
    x = gaussian(64, 64, "a", CPU)
    variants = x, x.view(32, 128), x.view(torch.float16), x.flip(0), x.flip(1)
    assert len({digest(variant) for variant in variants}) == len(variants)


def test_flop_and_byte_counts_are_exact():
    case = {"m": 3, "n": 200, "k": 256, "scales": "float32"}
    problem = OPERATIONS["fp8-gemm"].build(case, CPU)
    assert problem.flops == 2 * 3 * 200 * 256
    assert problem.bytes_moved == 3 * 256 + 200 * 256 + 2 * 3 * 200 + 4 * (3 * 2 + 2 * 2)
