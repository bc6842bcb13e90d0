"""Other processes on the GPU, which a worker in a container cannot see."""

import pynvml
import pytest

from narrowbench.harness.records.results import Clocks
from narrowbench.matrix import cli
from narrowbench.matrix.execution.gpu_neighbours import Neighbours
from narrowbench.matrix.runners import HostGpu
from narrowbench.matrix.runners.local import ExistingRunner
from tests.support import STUB, contenders, fake_nvml
from tests.support.stored import row

CARD = HostGpu(fake_nvml.UUIDS[0], "Fake GPU", "9.0")


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    fake_nvml.install(monkeypatch.setattr)


def test_a_run_in_a_container_warns_of_what_only_the_host_sees(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(ExistingRunner, "kind", "podman")
    cell = ["--suite=fp8-gemm", "--shape=16x128x128", "--impl=torch/cublas"]
    assert cli.main(["run", "torch", *cell, f"--python={STUB}", f"--out={tmp_path}"]) == 0
    assert [found["clocks_after"]["other_processes"] for found in contenders(tmp_path)] == [1]
    assert "Another process was on the GPU" in capsys.readouterr().err


def test_a_visitor_marks_only_the_cell_that_it_visited(monkeypatch):
    counts = iter([1, 3, 1, 1, 0])
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda handle: ["a"] * next(counts)
    )
    neighbours = Neighbours(CARD)
    timed = row("kernel", 10, clocks_after=Clocks(sm_mhz=1200, other_processes=0))
    neighbours.look()
    neighbours.look()
    assert neighbours.noted_in(timed).clocks_after == Clocks(sm_mhz=1200, other_processes=2)
    assert neighbours.noted_in(timed) == timed
    assert neighbours.noted_in(timed) == timed  # The worker has gone.


@pytest.mark.parametrize("query", ["nvmlInit", "nvmlDeviceGetComputeRunningProcesses"])
def test_a_driver_that_will_not_say_leaves_the_count_unknown(monkeypatch, query):
    monkeypatch.setattr(pynvml, query, fake_nvml.raising(pynvml.NVML_ERROR_NO_PERMISSION))
    assert Neighbours(CARD).noted_in(row("kernel", 10)).clocks_after is None
