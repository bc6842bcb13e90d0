from types import SimpleNamespace

import pytest
import torch

from narrowbench.harness.adapters import Needs
from narrowbench.harness.adapters.torch import gemm
from narrowbench.harness.base import poison
from narrowbench.harness.base.poison import poison_free_memory
from narrowbench.harness.measuring.measure import Measurer
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.results import METHODS, Measurement
from tests.harness.checking.subjects import assert_wrong
from tests.support import kernels


def pending(m=256, n=512, k=512, scales="float32", op="fp8-gemm"):
    case = {"m": m, "n": n, "k": k, "scales": scales}
    cell = Cell(env="env", suite="fp8-gemm", op=op, case=case, impl="test/kernel")
    return Measurement.pending(cell, METHODS["cpu"], "run")


def measure(bench, adapter, **case):
    return Measurer(bench, announce=lambda row: None).measure(pending(**case), adapter)


@pytest.mark.parametrize("scales", ["float32", "pow2"])
def test_a_correct_kernel_passes_with_the_errors_of_its_formats(bench, scales):
    row = measure(bench, kernels.correct, scales=scales)
    assert (row.status, row.reason) == ("ok", None)
    assert row.kernel_error == pytest.approx(0.00166, abs=0.00003)
    assert row.format_error == pytest.approx(0.037, abs=0.001)
    assert row.calc_diff == pytest.approx(0.000684, abs=0.00003)
    assert min(row.samples_us) > 0


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 576, 2048), (3, 130, 200), (130, 64, 128)])
def test_ragged_and_tiny_shapes_pass(bench, shape):
    row = measure(bench, kernels.correct, **dict(zip("mnk", shape, strict=True)))
    assert (row.status, row.reason) == ("ok", None)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("writes_nothing", {"step": "first-call"}),
        ("leaves_a_right_answer_in_free_memory", {"code": "not-finite"}),
        ("returns_a_prefilled_buffer", {"code": "not-finite"}),
        ("skips_the_last_row", {"code": "not-finite"}),
        ("copies_a_cached_result", {"step": "fresh-before"}),
        ("lags_one_call", {"step": "fresh-before", "error": pytest.approx(1.4, abs=0.1)}),
        ("drops_a_k_block", {"measure": "kernel error", "error": pytest.approx(0.498, abs=1e-3)}),
        ("one_bad_row", {"measure": "error of the worst row"}),
        ("one_bad_column", {"code": "over-limit"}),
        ("one_bad_element", {"measure": "kernel error", "error": pytest.approx(0.016, abs=1e-3)}),
        ("one_nan", {"code": "not-finite"}),
        ("biased", {"measure": "kernel error"}),
        ("transposes_a_scales", {"measure": "kernel error"}),
        ("transposes_b_scales", {"measure": "kernel error"}),
        ("returns_float32", {"code": "wrong-form", "what": "the output"}),
        ("returns_one_row", {"code": "wrong-form", "what": "the output"}),
        ("scribbles_on_its_inputs", {"code": "changed-inputs"}),
    ],
)
def test_a_faulty_kernel_is_wrong_and_has_no_time(bench, name, cause):
    assert_wrong(measure(bench, getattr(kernels, name)), **cause)


def test_one_bad_row_would_pass_a_check_of_the_whole_tensor(bench):
    row = measure(bench, kernels.one_bad_row)
    assert row.kernel_error < 2**-8 < 2**-7 < row.worst_row_error


def test_one_bad_element_in_a_long_row_is_found(bench):
    adapter = kernels.spoiled(lambda out: out[1, 9].add_(4))
    row = measure(bench, adapter, m=2, n=8192, k=128)
    assert_wrong(row, "over-limit", measure="error of the worst element")


def test_one_dropped_block_of_128_is_found(bench):
    row = measure(bench, kernels.drops_a_k_block, m=16, n=128, k=16384)
    assert row.status == "wrong"
    assert row.kernel_error == pytest.approx(128**-0.5, rel=0.1)


def test_transposed_scales_are_found_when_the_timed_scales_are_all_equal(bench):
    row = measure(bench, kernels.transposes_b_scales, scales="pow2")
    assert_wrong(row, probe="uneven-scales", shape="256x512x512")


def test_a_kernel_that_goes_wrong_during_timing_is_found(bench):
    row = measure(bench, kernels.wrong_in_calls(lambda call: call > 5))
    assert_wrong(row, step="last-timed-call")


def test_a_kernel_that_scribbles_does_not_get_the_next_one_blamed(bench):
    measurer = Measurer(bench, announce=lambda row: None)
    adapters = kernels.correct, kernels.scribbles_on_its_inputs, kernels.correct
    rows = [measurer.measure(pending(), adapter) for adapter in adapters]
    assert [row.status for row in rows] == ["ok", "wrong", "ok"]
    assert rows[0].input_digest == rows[2].input_digest


def test_an_exception_is_an_error_row(bench):
    row = measure(bench, kernels.raises)
    assert row.status == "error"
    assert row.reason.startswith("RuntimeError: no kernel image")


@pytest.mark.slow
def test_the_emulation_and_the_yardstick_pass(bench):
    assert measure(bench, gemm.emulated).status == "ok"
    yardstick = measure(bench, gemm.bf16, op="bf16-gemm")
    assert (yardstick.status, yardstick.format_error) == ("ok", 0)


@pytest.mark.parametrize("size", [512, 300_000, 1 << 20, 3 << 20, 50 << 20])
def test_freed_gpu_blocks_are_poisoned(gpu_bench, size):
    freed = [torch.zeros(size, dtype=torch.uint8, device="cuda") for _ in range(5)]
    del freed
    poison_free_memory(gpu_bench.device, output_sizes=[])
    reused = [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(5)]
    assert all(bool((block == 0xFF).all()) for block in reused)


def test_blocks_that_another_stream_has_freed_do_not_make_the_pool_grow(gpu_bench):
    """vLLM moves to a stream of its own, after the ceilings have freed gigabytes on the first."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    poison_free_memory(gpu_bench.device, output_sizes=[])
    reserved = torch.cuda.memory_reserved()
    poison_free_memory(gpu_bench.device, output_sizes=[])
    assert torch.cuda.memory_reserved() == reserved


def test_only_this_streams_free_blocks_in_the_usual_pool_are_asked_for(monkeypatch):
    def segment(stream, pool, size):
        blocks = [{"state": "inactive", "size": size}, {"state": "active_allocated", "size": 1}]
        return {
            "stream": stream,
            "segment_pool_id": pool,
            "segment_type": "large",
            "blocks": blocks,
        }

    snapshot = [segment(7, (0, 0), 100), segment(0, (0, 0), 200), segment(7, (0, 1), 300)]
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: snapshot)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=7))
    assert poison._free_cuda_blocks() == [100]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (
            "CUDA error: the provided PTX was compiled with an unsupported toolchain.",
            "old-driver",
        ),
        (
            "JIT compilation is disabled via FLASHINFER_DISABLE_JIT environment variable, but",
            "not-prebuilt",
        ),
        ("Artifact not found locally: a/header.h", "no-cubins"),
    ],
)
def test_a_kernel_that_cannot_be_had_is_unsupported_and_rivals_keep_the_case(bench, error, code):
    inputs = []

    def prepare(given):
        inputs.append(given)
        raise RuntimeError(error)

    measurer = Measurer(bench, announce=lambda row: None)
    rows = [measurer.measure(pending(), Needs()(prepare)) for _ in range(2)]
    assert [(row.status, row.cause.code) for row in rows] == [("unsupported", code)] * 2
    assert inputs[0] is inputs[1]
