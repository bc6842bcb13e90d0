import random
import statistics
import time

import pytest
import torch

from narrowbench.harness.adapters import Needs, Prepared
from narrowbench.harness.measuring.bench import Bench, open_bench
from narrowbench.harness.records.results import TIMERS, WARM_TIMERS, Activity, Method
from narrowbench.harness.timing import power, stopping
from narrowbench.harness.timing.events import LAUNCH_BOUND
from narrowbench.harness.timing.spans import (
    IncompleteTraceError,
    busy_us,
    from_first_start,
    split_calls,
)
from narrowbench.harness.timing.work import observe
from tests.harness.measuring.test_check import measure
from tests.support import kernels
from tests.support.fake_gpu import TOP_MHZ, FakeGpu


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
def fake(monkeypatch):
    return FakeGpu(monkeypatch)


def median(timing):
    return statistics.median(timing.samples_us)


def taking(fake, seconds):
    """A right kernel, which takes this long on the simulated GPU."""

    @Needs()
    def adapter(inputs):
        run = kernels.correct.prepare(inputs).run
        return Prepared(lambda: fake.launch("gemm", seconds) or run())

    return adapter


def test_a_trace_says_how_a_kernel_was_launched(fake):
    (kernel,) = fake.timer()(lambda: fake.launch("gemm", 1e-5)).kernels
    assert (kernel.threads, kernel.registers, kernel.shared_bytes) == (128, 168, 4096)


def test_two_tiles_of_one_kernel_are_not_the_same_code(fake):
    def signature(shared_bytes):
        fake.shared_bytes = shared_bytes
        (work,) = observe(torch.device("cuda"), [(bool, lambda: fake.launch("gemm", 1e-5))])
        return work.signature

    assert signature(4096) == signature(4096) != signature(8192)


def test_neither_compiling_nor_a_slow_start_reaches_the_median(fake):
    def run():
        if not fake.count("gemm"):
            fake.sleep(2)
        fake.launch("gemm", 0.011 if 0.011 * fake.count("gemm") < 0.15 else 0.009)

    assert median(fake.timer()(run)) == 9000


@pytest.mark.parametrize(
    ("timer", "delay_s", "time_us", "notes"),
    [
        ("trace", 0, 10, []),
        ("trace", 200e-6, 10, []),
        ("graph", 200e-6, 10, []),
        ("events", 0, 10, []),
        ("events", 200e-6, 114, [LAUNCH_BOUND]),
        ("host", 200e-6, 204, []),
    ],
)
def test_a_slow_launch_is_left_out_or_marked(fake, timer, delay_s, time_us, notes):
    cache = "warm" if timer in WARM_TIMERS else "cold"
    timing = fake.timer(timer, cache)(lambda: fake.sleep(delay_s) or fake.launch("gemm", 10e-6))
    assert (median(timing), timing.notes) == (pytest.approx(time_us, rel=0.02), notes)
    assert timing.host_us == pytest.approx(2 + delay_s * 1e6)


@pytest.mark.parametrize(("cache", "flushes"), [("cold", 20), ("warm", 0)])
def test_a_cold_cache_is_emptied_before_every_sample(fake, cache, flushes):
    timing = fake.timer(cache=cache)(lambda: fake.launch("gemm", 10e-6))
    assert (len(timing.samples_us), fake.count("flush")) == (20, flushes)


def test_a_profiler_that_records_nothing_gives_an_error_and_no_other_timer(fake):
    fake.lost_traces = 3
    row = measure(Bench(torch.device("cpu"), fake.timer()), taking(fake, 6.5e-6))
    assert (row.status, row.samples_us) == ("error", [])
    assert "the profiler recorded 0 of 40 markers" in row.reason


def test_an_empty_first_trace_is_retried_and_noted(fake):
    fake.lost_traces = 1
    row = measure(Bench(torch.device("cpu"), fake.timer()), taking(fake, 6.5e-6))
    assert (row.status, row.samples_us) == ("ok", [6.5] * 20)
    assert row.notes == ["traced again: the profiler recorded 0 of 40 markers"]
    assert row.kernels == [
        Activity(name="gemm", start_us=0, end_us=6.5, threads=128, registers=168, shared_bytes=4096)
    ]


def test_a_clock_that_drops_while_sampling_loses_no_sample(fake):
    fake.mhz = lambda: TOP_MHZ if fake.count("gemm") < 28 else 1580
    timing = fake.timer()(lambda: fake.launch("gemm", 100e-6 * TOP_MHZ / fake.mhz()))
    assert timing.samples_us == [100] * 18 + [125.316] * 2
    before, after = timing.clocks_before, timing.clocks_after
    assert (before.measured_mhz, before.throttle_reasons) == (TOP_MHZ, [])
    assert (after.measured_mhz, after.throttle_reasons) == (1580, ["power cap"])


def test_a_gpu_that_never_recovers_is_waited_for_once(fake):
    timer, fake.mhz = fake.timer(), lambda: 1580
    first, second = (timer(lambda: fake.launch("gemm", 10e-6)) for _ in range(2))
    assert first.samples_us == second.samples_us == [10] * 20
    assert first.rest_s == pytest.approx(power.LONGEST_REST_S, abs=0.02)
    assert second.rest_s < 0.003
    assert second.clocks_before.throttle_reasons == ["power cap"]


@pytest.mark.parametrize("recovery_s", [0, 0.04, 0.3])
def test_a_burst_rests_only_as_long_as_the_clock_needs(fake, recovery_s):
    timer, fake.mhz = fake.timer(), lambda: TOP_MHZ if fake.now > recovery_s else 1500
    timing = timer(lambda: fake.launch("gemm", 10e-6 * TOP_MHZ / fake.mhz()))
    assert timing.rest_s == pytest.approx(recovery_s, abs=0.01)
    assert median(timing) == 10


def test_a_slow_host_does_not_pass_for_a_slow_clock(fake):
    fake.launch_s = 200e-6
    assert power.spin_mhz() == TOP_MHZ


def test_a_long_kernel_is_sampled_in_bursts_too_short_to_throttle(fake):
    def mhz():
        since = fake.now - 0.06
        busy = [end - max(start, since) for name, start, end in fake.activities if name == "gemm"]
        return 1500 if sum(max(0, time) for time in busy) > 0.035 else TOP_MHZ

    timer, fake.mhz = fake.timer(), mhz
    samples = timer(lambda: fake.launch("gemm", 0.005 * TOP_MHZ / mhz())).samples_us
    assert samples == [5000] * 20


@pytest.mark.parametrize(("watts", "joules"), [(600, pytest.approx(0.12, rel=0.01)), (None, None)])
def test_sustained_load_reaches_the_cap_first_and_meters_a_call(fake, watts, joules):
    fake.watts, fake.mhz = watts, lambda: TOP_MHZ if fake.now < 0.5 else 1200
    timing = fake.timer(power="sustained")(lambda: fake.launch("gemm", 200e-6))
    assert (median(timing), timing.joules, timing.rest_s) == (200, joules, None)
    assert timing.clocks_before.measured_mhz == 1200
    sampled = fake.activities[[name for name, *_ in fake.activities].index("flush") :]
    assert sum(end - start for _, start, end in sampled) > 0.99 * (sampled[-1][2] - sampled[0][1])


@pytest.mark.parametrize(
    ("seconds", "spread", "samples"),
    [(10e-6, 0.002, 20), (10e-6, 0.03, 40), (10e-6, 0.5, 200), (0.004, 0.5, 49), (1, 0.5, 5)],
)
def test_sampling_stops_at_a_tight_median_or_at_a_cap(fake, seconds, spread, samples):
    noise = random.Random(0)
    timing = fake.timer()(lambda: fake.launch("gemm", seconds * (1 + spread * noise.random())))
    assert len(timing.samples_us) == pytest.approx(samples, rel=0.15)


def test_times_that_differ_by_one_tick_are_tight():
    assert stopping.is_tight([1.728, 1.76, 1.792] * 7)
    assert not stopping.is_tight([1.6, 1.76, 1.92] * 7)


def test_the_trace_holds_the_call_and_nothing_else(gpu_bench):
    source = torch.ones(1 << 20, device="cuda")
    target, side = torch.empty_like(source), torch.cuda.Stream()

    def run():
        target.copy_(source)
        with torch.cuda.stream(side):
            source.cos()

    timing = gpu_bench.timer(run)
    assert len(timing.samples_us) >= stopping.USUAL_SAMPLES
    assert [("Memcpy" in item.name, "cos" in item.name) for item in timing.kernels] == [
        (True, False),
        (False, True),
    ]
    assert timing.clocks_before.measured_mhz == pytest.approx(gpu_bench.gpu.max_sm_mhz, rel=0.3)


def test_a_gpus_trace_gives_a_kernels_threads_and_registers(gpu_bench):
    (kernel,) = gpu_bench.timer(torch.ones(1 << 20, device="cuda").cos).kernels
    assert kernel.threads % 32 == 0
    assert 0 < kernel.registers <= 255


def test_a_call_that_launches_nothing_gets_no_time(gpu_bench):
    with pytest.raises(IncompleteTraceError, match="no GPU work in 20 of 20"):
        gpu_bench.timer(lambda: None)


def bench_with(timer, power="burst"):
    cache = "warm" if timer in WARM_TIMERS else "cold"
    return open_bench("cuda", Method(timer=timer, cache=cache, power=power))


def test_a_slow_launch_is_left_out_on_a_gpu(gpu_bench):
    x = torch.ones(3 << 20, device="cuda")

    def delayed():
        until = time.perf_counter() + 200e-6
        while time.perf_counter() < until:
            pass
        return x.cos()

    assert median(gpu_bench.timer(delayed)) == pytest.approx(
        median(gpu_bench.timer(x.cos)), rel=0.1
    )
    assert bench_with("events").timer(delayed).notes == [LAUNCH_BOUND]


@pytest.mark.parametrize("timer", TIMERS)
def test_every_timer_gives_a_checked_row_on_a_gpu(gpu_bench, timer):
    row = measure(bench_with(timer), kernels.correct)
    assert (row.status, row.reason) == ("ok", None)
    assert min(row.samples_us) > 0


def test_sustained_load_draws_a_gpus_power(gpu_bench):
    x = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    timing = bench_with("trace", "sustained").timer(lambda: x @ x)
    watts = timing.joules / median(timing) * 1e6
    assert watts == pytest.approx(gpu_bench.gpu.power_limit_w, rel=0.25)


def test_work_that_escapes_a_graph_is_wrong(gpu_bench):
    @Needs()
    def escapes(inputs):
        out = inputs.empty_output()

        def run():
            if not torch.cuda.is_current_stream_capturing():
                out.copy_(kernels.product(inputs.a, inputs.b))
            inputs.a.scales.sum()
            return out

        return Prepared(run)

    row = measure(bench_with("graph"), escapes)
    assert (row.status, row.cause.fields["step"]) == ("wrong", "last-timed-call")
