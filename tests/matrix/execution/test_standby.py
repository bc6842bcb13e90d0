"""Workers start side by side, and are timed in turn."""

import signal
from pathlib import Path

import pytest

from tests.support import (
    ON_CPU,
    checkout_with_kernels,
    contenders,
    narrowbench,
    records,
    start_narrowbench,
    wait_until,
)

pytestmark = pytest.mark.slow
RUN = ["run", "torch", "--suite=fp8-gemm", "--shape=1x128x128", "--rounds=2", "--jobs=2", *ON_CPU]
LOGGING = """
import os, time

def _log(step):
    with open(os.environ["TEST_KERNEL_LOG"], "a") as file:
        print(step, os.getpid(), file=file)

_log("import")
{fault}

@Needs()
def logged(inputs):
    _log("measure")
    return correct.prepare(inputs)
"""
# Each process that measures is slower than the last, so the cell stays noisy.
SLOWING = """
import dataclasses, types
_right = correct

def _slowed(inputs):
    with open(os.environ["TEST_KERNEL_LOG"]) as file:
        delay = len({line for line in file if line.startswith("measure")}) * 0.002
    kernel = _right.prepare(inputs)
    return dataclasses.replace(kernel, run=lambda: (time.sleep(delay), kernel.run())[1])

correct = types.SimpleNamespace(prepare=_slowed)
"""


def logging_checkout(folder, monkeypatch, fault=""):
    root = checkout_with_kernels(folder, "logged")
    with (root / "harness/adapters/torch/faulty.py").open("a") as file:
        file.write(LOGGING.format(fault=fault))
    monkeypatch.setenv("TEST_KERNEL_LOG", str(folder / "log"))
    (folder / "log").touch()
    return root


def steps(folder):
    return list(dict.fromkeys(tuple(x.split()) for x in (folder / "log").read_text().splitlines()))


def test_all_import_before_any_measures_and_each_round_has_its_own_process(tmp_path, monkeypatch):
    root, out = logging_checkout(tmp_path, monkeypatch), tmp_path / "out"
    done = narrowbench(*RUN, "--out", out, root=root)

    assert done.returncode == 0, done.stderr
    assert [step for step, _ in steps(tmp_path)] == ["import", "import", "measure", "measure"]
    assert len({process for _, process in steps(tmp_path)}) == len(records(out, "process")) == 2
    assert [(row["round"], row["status"]) for row in contenders(out)] == [(1, "ok"), (2, "ok")]


@pytest.mark.parametrize(
    ("jobs", "expected"),
    [
        (3, ["import"] * 3 + ["measure"] * 3 + ["import", "measure"]),
        (5, ["import"] * 4 + ["measure"] * 4),
    ],
)
def test_spare_room_goes_to_the_workers_of_extra_rounds(tmp_path, monkeypatch, jobs, expected):
    root, out = logging_checkout(tmp_path, monkeypatch, SLOWING), tmp_path / "out"
    done = narrowbench(*RUN, f"--jobs={jobs}", "--max-rounds=4", "--out", out, root=root)

    assert done.returncode == 0, done.stderr
    assert [step for step, _ in steps(tmp_path)] == expected
    assert [row["round"] for row in contenders(out)] == [1, 2, 3, 4]
    assert len(records(out, "process")) == 4


def test_a_spare_worker_that_gets_no_round_is_ended(tmp_path, monkeypatch):
    root, out = logging_checkout(tmp_path, monkeypatch, "correct = None"), tmp_path / "out"
    narrowbench(*RUN, "--jobs=3", "--max-rounds=3", "--out", out, root=root)

    assert [step for step, _ in steps(tmp_path)] == ["import"] * 3 + ["measure"] * 2
    assert not any(Path("/proc", process).exists() for _, process in steps(tmp_path))


def test_a_fault_in_an_import_is_reported_by_the_worker_that_starts_in_its_turn(
    tmp_path, monkeypatch
):
    root = logging_checkout(tmp_path, monkeypatch, "raise OSError('libvendor.so is missing')")
    narrowbench(*RUN, "--out", tmp_path / "out", root=root)

    reasons = [row["reason"] for row in contenders(tmp_path / "out")]
    assert reasons == ["OSError: libvendor.so is missing"] * 2


def test_an_interrupt_ends_the_workers_that_have_no_job_yet(tmp_path, monkeypatch):
    root = logging_checkout(tmp_path, monkeypatch, "time.sleep(600)")
    host = start_narrowbench(*RUN, "--out", tmp_path / "out", root=root)
    wait_until(lambda: len(steps(tmp_path)) == 2)
    host.send_signal(signal.SIGINT)

    assert host.wait(60) == 130
    assert not any(Path("/proc", process).exists() for _, process in steps(tmp_path))
