"""A GPU in simulated time, with just enough of torch.cuda and its profiler for the timers."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from narrowbench.harness.records.results import Clocks, Method
from narrowbench.harness.timing import gpu, host, power, trace

TOP_MHZ = 1980
_LAUNCH = '"registers per thread": 168, "shared memory": {}, "grid": [9, 1, 1], "block": [64, 2, 1]'


class FakeGpu:
    """One queue. The host runs ahead of it, until it waits."""

    def __init__(self, monkeypatch):
        self.now = self.free_at = 0.0
        self.mhz = lambda: TOP_MHZ
        self.watts, self.launch_s = 600, 2e-6
        self.lost_traces, self.shared_bytes = 0, 4096
        self.activities, self._captured = [], None
        clock = SimpleNamespace(perf_counter=lambda: self.now, sleep=self.sleep)
        for module in (gpu, host, power, trace):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(trace, "profile", self._profile)
        for name, stand_in in {
            "synchronize": self.synchronize,
            "_sleep": lambda cycles: self.launch("spin_kernel", 1e-8 + cycles / self.mhz() / 1e6),
            "Event": lambda enable_timing: _Event(self),
            "CUDAGraph": lambda: _Graph(self),
            "graph": self._capture,
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)

    def timer(self, timer="trace", cache="cold", power="burst"):
        flush = SimpleNamespace(sum=lambda: self.launch("flush", 90e-6))
        return gpu.GpuTimer(Method(timer=timer, cache=cache, power=power), flush, self)

    def launch(self, name, seconds):
        self.now += self.launch_s
        if self._captured is None:
            self.enqueue(name, seconds)
        else:
            self._captured.append((name, seconds))

    def enqueue(self, name, seconds):
        start = max(self.now, self.free_at)
        self.free_at = start + seconds
        self.activities.append((name, start, self.free_at))

    def count(self, name):
        return sum(name == activity[0] for activity in self.activities)

    def sleep(self, seconds):
        self.now += seconds

    def synchronize(self):
        self.now = max(self.now, self.free_at)

    def clocks(self):
        return Clocks(sm_mhz=self.mhz(), throttle_reasons=["power cap"] * (self.mhz() < TOP_MHZ))

    def joules(self):
        self.now += 0.003
        return self.watts and self.watts * (self.now // 0.1) * 0.1

    @contextmanager
    def _capture(self, graph):
        self._captured = graph.kernels
        try:
            yield
        finally:
            self._captured = None

    @contextmanager
    def _profile(self, experimental_config, **options):
        first, events = len(self.activities), []
        details = _LAUNCH.format(self.shared_bytes) * _gives_details(experimental_config)
        results = SimpleNamespace(events=lambda: events, trace_start_ns=lambda: 0)
        yield SimpleNamespace(kineto_results=results)
        self.lost_traces -= 1
        if self.lost_traces < 0:
            for name, start, end in self.activities[first:]:
                events.append(_traced(name, start, end, "CUDA", details))
                events.append(_traced("launch", start, end, "CPU", ""))


def _gives_details(config):
    """The real profiler decides, on the CPU."""
    with torch.autograd.profiler.profile(use_kineto=True, experimental_config=config) as profiler:
        torch.empty(1)
    return bool(profiler.kineto_results.events()[0].metadata_json())


def _traced(name, start, end, device, details):
    return SimpleNamespace(
        metadata_json=lambda: details,
        name=lambda: name,
        start_ns=lambda: start * 1e9,
        end_ns=lambda: end * 1e9,
        device_type=lambda: getattr(torch.autograd.DeviceType, device),
        is_user_annotation=lambda: False,
    )


class _Event:
    def __init__(self, device):
        self._device, self.at = device, None

    def record(self):
        self.at = max(self._device.now, self._device.free_at)

    def query(self):
        return self._device.now >= self.at

    def synchronize(self):
        self._device.now = max(self._device.now, self.at)

    def elapsed_time(self, end):
        return (end.at - self.at) * 1000


class _Graph:
    def __init__(self, device):
        self._device, self.kernels = device, []

    def replay(self):
        for kernel in self.kernels:
            self._device.enqueue(*kernel)
