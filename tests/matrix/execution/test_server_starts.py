"""A server gets the GPU only once the last one's memory is free."""

import itertools
import threading
from collections import Counter
from types import SimpleNamespace

import pynvml

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.matrix.execution import server_starts
from narrowbench.matrix.execution.gpus import choose_gpu
from narrowbench.matrix.execution.supervisor import server_key
from narrowbench.reports.analysis.advice.server_results import server_cells
from tests.support import fake_nvml

STARTS = [server_cells(Traffic(), [], "vllm", "vllm/default", round) for round in (1, 2, 3)]


class Host:
    """A pool, a supervisor and a GPU in one. A held server takes `held_gib` of the GPU."""

    def __init__(self, monkeypatch, held_gib=0):
        self.held, self.prepared, self.held_gib = Counter(), 0, held_gib
        self.others_gib = itertools.repeat(1)
        fake_nvml.install(monkeypatch.setattr)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", self.memory)
        progress = SimpleNamespace(echo=print)
        context = SimpleNamespace(
            compile_jobs=8, workers=1, progress=progress, stop=threading.Event()
        )
        self.starts = server_starts.ServerStarts(context, {"vllm": self}, self, choose_gpu(), list)

    def memory(self, handle):
        return SimpleNamespace(used=next(self.others_gib) + self.held_gib * self.held.total() << 30)

    def prestart_server(self, cells):
        self.held[server_key(cells)] += 1
        self.prepared += 1

    def counts(self):
        return self.held

    def close(self):
        self.held.clear()

    def await_ready(self, stop):
        pass


def test_the_next_server_waits_while_the_driver_frees_the_last_ones_memory(monkeypatch):
    host = Host(monkeypatch)
    for start in host.starts.in_turn(STARTS):
        assert next(host.others_gib) == 1
        assert host.held.pop(server_key(start)) == 1
        host.others_gib = itertools.chain([75, 75, 30], itertools.repeat(1))
    assert host.prepared == 3


def test_servers_that_take_memory_while_they_are_held_are_started_alone(monkeypatch):
    monkeypatch.setattr(server_starts, "FREEING_S", 0)
    host = Host(monkeypatch, held_gib=1)
    assert [host.held.total() for _ in host.starts.in_turn(STARTS)] == [0, 0, 0]
    assert host.prepared == 3


def test_memory_that_another_program_keeps_does_not_stop_the_run(monkeypatch):
    monkeypatch.setattr(server_starts, "FREEING_S", 0)
    host = Host(monkeypatch)
    host.others_gib = itertools.repeat(5)
    assert [host.held.total() for _ in host.starts.in_turn(STARTS)] == [3, 3, 3]
