"""The README's commands, through the real nox."""

import csv
import os
import re
import subprocess
import sys
import tomllib

import jsonschema_rs
import pytest

from tests.support import ON_CPU, ON_STUB, ROOT, narrowbench, records, script, strict_json


def nox(*arguments, cwd, script_mode="none"):
    command = [sys.executable, "-m", "nox", "-f", ROOT / "noxfile.py", "--envdir", cwd / ".nox"]
    variables = os.environ | {"NOX_SCRIPT_MODE": script_mode, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [*command, *arguments], cwd=cwd, env=variables, capture_output=True, text=True, check=False
    )


@pytest.mark.slow
def test_the_demo_installs_the_lock_and_writes_a_report_marked_as_a_cpu_run(tmp_path):
    result = nox(cwd=tmp_path, script_mode="fresh")

    assert result.returncode == 0, result.stderr
    for message in ("demo on the CPU", "Using the venv runner", "A GPU adds"):
        assert message in result.stderr
    assert re.search(r"fp8-gemm: time in µs\n.*\btorch/emulated ", result.stdout, re.DOTALL)
    (folder,) = (tmp_path / "results").iterdir()
    report = (folder / "report.md").read_text()
    assert report.startswith("# narrowbench: CPU run")
    narrowbench("report", folder, "--out", tmp_path / "again")
    assert (tmp_path / "again/report.md").read_text() == report

    (process,) = records(folder, "process")
    assert (process["runner"], process["lock_differences"]) == ("venv", [])
    lock = ROOT / "docker/torch-2.16.0/requirements.txt"
    assert (folder / "locks/torch-2.16.0.txt").read_text() == lock.read_text()
    schema = strict_json((ROOT / "reports/results.schema.json").read_text())
    for kind in ("run", "process", "measurement"):
        for record in records(folder, kind):
            jsonschema_rs.validate(schema, record)


@pytest.mark.slow
def test_sessions_share_one_report_even_if_an_environment_fails(tmp_path):
    broken = script(tmp_path / "python", "exit 1")
    options = [*ON_CPU, "--python", f"sglang={broken}", "--shape", "8x128x128", "--out", "joint"]
    result = nox("-s", "bench-sglang", "bench-vllm", "bench-torch", "--", *options, cwd=tmp_path)

    assert result.returncode == 1
    assert result.stderr.count("Report: ") == 1
    rows = list(csv.DictReader((tmp_path / "joint/report.csv").read_text().splitlines()))
    contenders = [row for row in rows if row["role"] == "contender"]
    assert {row["case"].split()[0] for row in contenders} == {"8x128x128"}
    assert {(row["vendor"], row["status"]) for row in contenders} == {
        ("sglang", "error"),
        ("vllm", "unsupported"),
        ("torch", "unsupported"),
        ("torch", "ok"),
    }
    assert "vllm-0.36.0 did not run from its lock" in result.stderr


def test_a_bench_session_never_falls_back_to_the_cpu(tmp_path):
    result = nox("-s", "bench-vllm", cwd=tmp_path)
    assert result.returncode == 1
    assert "cannot benchmark without a GPU" in result.stderr
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_a_run_that_measures_no_contender_fails(tmp_path):
    result = narrowbench("run", "vllm", *ON_CPU, "--out", tmp_path)
    assert result.returncode == 1
    assert "Nothing could be measured" in result.stderr


def test_each_pin_has_a_session_under_both_its_names(tmp_path):
    sessions = {item["session"] for item in strict_json(nox("-l", "--json", cwd=tmp_path).stdout)}
    listed = set(re.findall(r"^[-*] (\S+)", nox("-l", cwd=tmp_path).stdout, flags=re.MULTILINE))
    assert sessions == {"demo"}
    assert listed >= {"bench-torch", "bench-vllm", "bench-sglang", "bench-vllm-0.36.0"}


@pytest.mark.parametrize("sessions", [["collate"], ["collate", "bench-vllm"]])
def test_collate_out_of_order_is_an_error_not_an_empty_success(tmp_path, sessions):
    result = nox("-s", *sessions, cwd=tmp_path)
    assert result.returncode == 1
    assert "Nothing is queued" in result.stderr


def test_the_noxfile_asks_for_the_projects_dependencies():
    block = (ROOT / "noxfile.py").read_text().split("# ///")[1].removeprefix(" script")
    nox_itself, *rest = tomllib.loads(re.sub(r"(?m)^# ?", "", block))["dependencies"]
    assert nox_itself.startswith("nox")
    assert rest == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


@pytest.mark.slow
def test_the_libraries_debug_logs_stay_out_of_a_first_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path / "no font cache yet"))
    result = nox("--", *ON_STUB, "--suite=fp8-quant", "--shape=1x128", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert set(re.findall(r"^([\w.]+) > ", result.stderr, flags=re.MULTILINE)) == {"nox"}
