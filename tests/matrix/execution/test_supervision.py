"""Workers that crash, hang or cannot start."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.support import (
    ON_STUB,
    checkout_with_kernels,
    contenders,
    narrowbench,
    on_both_workers,
    processes_with,
    records,
    script,
    start_narrowbench,
    wait_until,
)

ONE_CASE = ["run", "torch", "--shape", "16x256x256", "--impl", "test/*"]


@on_both_workers
def test_a_crash_costs_one_cell_and_the_rest_run_in_a_new_process(tmp_path, worker):
    root, out = checkout_with_kernels(tmp_path, "correct", "segfaults", "correct"), tmp_path / "out"
    result = narrowbench(*ONE_CASE, *worker, "--out", out, root=root)

    first, crashed, third = contenders(out)
    assert result.returncode == 1
    assert [row["status"] for row in (first, crashed, third)] == ["ok", "error", "ok"]
    assert first["process"] == crashed["process"] != third["process"]
    assert "signal 11" in crashed["reason"]
    assert crashed["input_digest"] == first["input_digest"]
    assert len(records(out, "process")) == 2
    assert "Segmentation fault" in (out / "logs/torch-2.16.0.log").read_text()
    assert f"with any traceback: {out}/logs\n" in result.stderr


@pytest.mark.slow
def test_a_broken_cuda_context_costs_one_cell(tmp_path, gpu_bench):
    root = checkout_with_kernels(tmp_path, "correct", "faults_the_gpu", "correct")
    narrowbench(*ONE_CASE, "--python", sys.executable, "--out", tmp_path / "out", root=root)

    first, faulted, third = contenders(tmp_path / "out")
    assert [row["status"] for row in (first, faulted, third)] == ["ok", "error", "ok"]
    assert faulted["process"] != third["process"]
    assert [row["evidence"] for row in (first, faulted)] == ["hardware", "none"]


@on_both_workers
def test_every_kind_of_failure_gets_its_row_and_leaves_no_process(tmp_path, private_cache, worker):
    limit = 2 if worker == ON_STUB else 15
    names = "raises", "one_nan", "exits_quietly", "hangs", "correct"
    root, out = checkout_with_kernels(tmp_path, *names), tmp_path / "out"
    result = narrowbench(*ONE_CASE, *worker, "--timeout", limit, "--out", out, root=root)

    raised, nan, exited, hung, _ = rows = contenders(out)
    assert result.returncode == 1
    assert [row["status"] for row in rows] == ["error", "wrong", "error", "timeout", "ok"]
    assert raised["process"] == exited["process"]
    assert raised["reason"] == "RuntimeError: no kernel image in <path>/kernel.so"
    assert exited["cause"]["code"] == "worker-died"
    assert exited["cause"]["fields"]["ending"] == "exit status 0"
    assert hung["cause"] == {"code": "timeout", "fields": {"seconds": limit}}
    # The strict parser read the NaN error as null, and the report shows a failure.
    assert (nan["kernel_error"], nan["samples_us"]) == (None, [])
    assert "test/1-one_nan in torch-2.16.0 is wrong in 1 " in (out / "report.md").read_text()

    assert processes_with(str(private_cache)) == []
    stored = "".join(file.read_text() for file in out.rglob("*") if file.is_file())
    assert "about to hang" in stored
    for private in (f"{Path.home()}/", str(tmp_path), str(private_cache), sys.prefix):
        assert private not in stored


@on_both_workers
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_keeps_finished_cells_and_frees_the_device(
    tmp_path, private_cache, stop, worker
):
    root, out = checkout_with_kernels(tmp_path, "correct", "hangs", "correct"), tmp_path / "out"
    host = start_narrowbench(*ONE_CASE, *worker, "--out", out, root=root)
    wait_until(lambda: processes_with(f"hung-compiler {private_cache}") and contenders(out))
    host.send_signal(stop)

    assert host.wait() == (-stop if stop == signal.SIGKILL else 130)
    wait_until(lambda: not processes_with(str(private_cache)))
    assert [row["status"] for row in contenders(out)] == ["ok"]
    report = narrowbench("report", out, "--format", "csv").stdout
    assert report.count("the run stopped before this cell") == 2


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("echo broken; exit 7", "exit status 7:\nbroken"),
        ("echo hello", "did not behave as a Python interpreter"),
        (f'exec {sys.executable} -S "$@"', "No module named 'torch'"),
        (
            f'[ "$2" = --fingerprint ] && exec {sys.executable} "$@"; echo no luck; exit 3',
            "ended with exit status 3 before it was ready; its last output was: no luck",
        ),
    ],
)
def test_an_environment_that_cannot_start_fails_each_cell_with_the_cause(tmp_path, body, reason):
    python, out = script(tmp_path / "python", body), tmp_path / "out"
    options = ["--suite", "fp8-gemm", "--device", "cpu", "--python", python, "--out", out]
    result = narrowbench("run", "torch", *options)

    rows = records(out, "measurement")
    assert result.returncode == 1
    assert len(rows) == len(records(out, "run")[0]["plan"]) == 11
    assert all(row["status"] == "error" and reason in row["reason"] for row in rows)
    assert result.stderr.count("could not run") == 1


@pytest.mark.parametrize(("library", "status"), [("sglang 0.5.23", 0), ("sglang 0.6.0", 1)])
def test_a_known_fault_fails_a_run_only_in_another_release(tmp_path, library, status):
    cells = ["--suite=attention", "--quick", "--impl=sglang/triton", "--set=window=0,128"]
    variables = os.environ | {"TEST_LIBRARY": library}
    done = narrowbench("run", "sglang", *cells, *ON_STUB, "--out", tmp_path, env=variables)
    assert done.returncode == status, done.stderr
    wrong = [row for row in contenders(tmp_path) if row["status"] == "wrong"]
    assert {"known_fault" in row["cause"]["fields"] for row in wrong} == {status == 0}
