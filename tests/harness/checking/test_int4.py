"""INT4 with zero points, other groups and FP16, in dense and in expert layers."""

import pytest
import torch

import narrowbench
from narrowbench.harness.adapters.common import int4_layouts
from narrowbench.harness.formats.weights import int4_format, quantize_weights, stacked
from narrowbench.harness.measuring.measure import Measurer
from tests.harness.checking.subjects import assert_wrong, pending
from tests.user_files.serving_operations import activated

AWQ = {"group_size": 32, "scheme": "awq", "dtype": "fp16"}


def decoded(data, scales, zeros, read=lambda zeros: zeros):
    nibbles = torch.stack([data & 15, data >> 4], dim=-1).flatten(-2).float()
    groups = nibbles.unflatten(-1, (scales.shape[-1], -1))
    offsets = 8 if zeros is None else read(zeros).float()[..., None]
    return ((groups - offsets) * scales.float()[..., None]).flatten(-2)


def dense(read):
    def prepare(a, b, b_scales, b_zeros, dtype):
        return lambda: (a.float() @ decoded(b, b_scales, b_zeros, read).T).to(dtype)

    return prepare


def experts(read):
    def prepare(x, topk_ids, topk_weights, w13_zeros, w2_zeros, group_size, dtype, **given):
        def run():
            w13 = decoded(given["w13"], given["w13_scales"], w13_zeros, read)
            w2 = decoded(given["w2"], given["w2_scales"], w2_zeros, read)
            out = torch.zeros_like(x, dtype=torch.float32)
            for expert in range(len(w2)):
                tokens, places = (topk_ids == expert).nonzero(as_tuple=True)
                hidden = activated("silu", *(x[tokens].float() @ w13[expert].T).chunk(2, dim=1))
                out.index_add_(
                    0, tokens, hidden @ w2[expert].T * topk_weights[tokens, places, None]
                )
            return out.to(dtype)

        return run

    return prepare


def measure(bench, op, function, **case):
    adapter = narrowbench.kernel(op, "test/kernel")(function).narrowbench_adapter
    case |= {"format": "int4"} if op == "moe" else {}
    return Measurer(bench, announce=lambda row: None, seed=1).measure(pending(op, **case), adapter)


@pytest.mark.parametrize(("op", "kernel"), [("int4-gemm", dense), ("moe", experts)])
@pytest.mark.slow
def test_a_kernel_must_read_every_zero_point(bench, op, kernel):
    row = measure(bench, op, kernel(lambda zeros: zeros), **AWQ)
    assert row.status == "ok", row.reason
    # Gaussian weights have none so far from the middle, so only a probe shows this.
    assert_wrong(measure(bench, op, kernel(lambda zeros: zeros.clamp(1, 14)), **AWQ))


@pytest.mark.parametrize(
    ("case", "lacking"), [({"scheme": "awq"}, "b_zeros"), ({"dtype": "fp16"}, "dtype")]
)
def test_a_kernel_gets_no_int4_that_it_would_misread(bench, case, lacking):
    def plain(a, b, b_scales):
        return lambda: (a.float() @ decoded(b, b_scales, None).T).bfloat16()

    assert measure(bench, "int4-gemm", plain, scheme="gptq").status == "ok"
    row = measure(bench, "int4-gemm", plain, **case)
    assert (row.status, lacking in row.reason) == ("unsupported", True)


def test_zero_points_spread_a_groups_range_over_all_nibbles():
    x = torch.arange(-3.0, 13.0).repeat(2)[None] / 2
    weights = quantize_weights(x, int4_format(32, "awq", torch.float16))
    assert (weights.scales.item(), weights.zeros.item()) == (0.5, 3)
    assert torch.equal(weights.dequantize(), x)


@pytest.mark.parametrize(
    ("scheme", "word"), [("awq", 0x75316420), ("gptq", 0x76543210 + 0x11111111)]
)
def test_a_word_holds_its_nibbles_in_the_checkpoints_order(scheme, word):
    """AWQ packs eight rows into a word, and GPTQ eight columns."""
    ramp = torch.arange(8.0)
    x = ramp[:, None].repeat(1, 32) if scheme == "awq" else (ramp - 7).repeat(8, 4)
    x[:, -1] = 15 if scheme == "awq" else -7
    weights = quantize_weights(x, int4_format(32, scheme, torch.float16))
    alone, stack = (int4_layouts.stored(w)["qweight"] for w in (weights, stacked([weights] * 2)))
    assert alone[0, 0].item() & 0xFFFFFFFF == word
    assert torch.equal(stack[1], alone)
