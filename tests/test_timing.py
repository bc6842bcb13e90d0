import itertools
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from harness.bench import Bench
from harness.records.results import Activity, Clocks
from harness.timing import trace
from harness.timing.spans import IncompleteTraceError, busy_us, from_first_start, split_calls
from tests import kernels
from tests.test_check import measure


def span(start, end, name="kernel"):
    return Activity(name=name, start_us=start, end_us=end)


def marker(start):
    return span(start, start + 1, "at::cuda::spin_kernel(long)")


def test_busy_time_leaves_out_gaps_and_counts_overlaps_once():
    assert busy_us([span(30, 35), span(0, 10), span(2, 4), span(8, 12)]) == 17


def test_only_work_between_a_pair_of_markers_counts():
    flushes = [span(0, 90, "flush"), span(200, 290, "flush")]
    calls = [span(110, 115), span(310, 317)]
    markers = [marker(100), marker(120), marker(300), marker(320)]
    assert split_calls(markers + calls + flushes, 2) == [[calls[0]], [calls[1]]]


def test_kept_kernels_are_timed_from_the_first():
    assert from_first_start([span(100, 105), span(120, 121)]) == [span(0, 5), span(20, 21)]


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([marker(0), span(2, 3), marker(4), marker(6), span(8, 9)], "3 of 4 markers"),
        ([marker(0), span(2, 3), marker(4), marker(6), marker(8)], "no GPU work in 1 of 2"),
        ([marker(0), span(2, 2), marker(4), marker(6), span(7, 7), marker(8)], "no GPU work"),
        (
            [marker(0), span(1, 2), span(2, 3), marker(4), marker(6), span(7, 8), marker(9)],
            "1 to 2 kernels",
        ),
    ],
)
def test_a_trace_with_lost_events_is_refused(events, message):
    with pytest.raises(IncompleteTraceError, match=message):
        split_calls(events, 2)


@pytest.fixture
def profiled_bench(monkeypatch):
    """The GPU's timer on a CPU, with a profiler that gives the prepared traces in turn."""

    def make(*traces):
        remaining = iter(traces)

        def profile(activities):
            events = next(remaining)
            results = SimpleNamespace(events=lambda: events, trace_start_ns=lambda: 0)
            return nullcontext(SimpleNamespace(profiler=SimpleNamespace(kineto_results=results)))

        monkeypatch.setattr(trace, "profile", profile)
        monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: None)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
        clocks = (Clocks(sm_mhz=mhz) for mhz in itertools.cycle([1980, 1200]))
        return Bench(torch.device("cpu"), trace.TraceTimer(torch.ones(1), lambda: next(clocks)))

    return make


def event(name, start_ns, end_ns, device=torch.autograd.DeviceType.CUDA):
    return SimpleNamespace(
        name=lambda: name,
        start_ns=lambda: start_ns,
        end_ns=lambda: end_ns,
        device_type=lambda: device,
        is_user_annotation=lambda: False,
    )


def test_t4_a_profiler_that_records_nothing_gives_an_error_row(profiled_bench):
    row = measure(profiled_bench([], [], []), kernels.correct)
    assert (row.status, row.samples_us) == ("error", [])
    assert "the profiler recorded 0 of 60 markers" in row.reason


def test_t4_an_empty_first_trace_is_retried_and_noted(profiled_bench):
    events = [
        item
        for at in range(0, 30 * 100_000, 100_000)
        for item in (
            event("flush", at, at + 80_000),
            event("spin_kernel", at + 81_000, at + 82_000),
            event("cudaLaunchKernel", at + 83_000, at + 95_000, torch.autograd.DeviceType.CPU),
            event("gemm", at + 84_000, at + 90_500),
            event("spin_kernel", at + 96_000, at + 97_000),
        )
    ]
    row = measure(profiled_bench([], events), kernels.correct)
    assert (row.status, row.samples_us) == ("ok", [6.5] * 30)
    assert row.notes == ["traced again: the profiler recorded 0 of 60 markers"]
    assert row.kernels == [span(0, 6.5, "gemm")]
    assert (row.clocks_before.sm_mhz, row.clocks_after.sm_mhz) == (1980, 1200)


def test_the_trace_holds_the_call_and_nothing_else(gpu_bench):
    source = torch.ones(1 << 20, device="cuda")
    target, side = torch.empty_like(source), torch.cuda.Stream()

    def run():
        target.copy_(source)
        with torch.cuda.stream(side):
            source.cos()

    timing = gpu_bench.timer(run)
    assert len(timing.samples_us) == trace.CALLS
    assert [("Memcpy" in item.name, "cos" in item.name) for item in timing.kernels] == [
        (True, False),
        (False, True),
    ]
    assert timing.clocks_before.sm_mhz > 0


def test_a_call_that_launches_nothing_gets_no_time(gpu_bench):
    with pytest.raises(IncompleteTraceError, match="no GPU work in 30 of 30"):
        gpu_bench.timer(lambda: None)
