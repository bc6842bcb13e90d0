"""`run --dry-run` says what a run would do, and touches nothing."""

import re
import socket
import subprocess

import pytest

from narrowbench.matrix import cli
from narrowbench.matrix.catalog.environments.locks import read_lock
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.runners.local import VenvRunner
from tests.support import ON_STUB, ROOT, records

QUANT = ["run", "torch", "--suite=fp8-quant", "--shape=1x128", "--shape=2x128"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NARROWBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")


@pytest.fixture
def dry_run(tmp_path, capsys):
    def everything():
        return {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}

    def run(*arguments, status=0):
        before = everything()
        capsys.readouterr()
        assert cli.main([*arguments, "--dry-run"]) == status
        assert everything() == before
        return capsys.readouterr()

    return run


def cells_in(text):
    lines = text.partition("To see which")[0].strip().splitlines()[4:]
    return [re.split(r"  +", line) for line in lines]


def test_it_lists_the_very_cells_that_the_run_then_measures(tmp_path, dry_run):
    run = [*QUANT, f"--kernel={ROOT}/examples/triton_kernel", "--rounds=2", "--out=out", *ON_STUB]
    shown = dry_run(*run)
    assert cli.main(run) == 0

    rows = records(tmp_path / "out", "measurement")
    listed = [(c[0], c[2], c[4].split()[0], c[5]) for c in cells_in(shown.out)]
    assert sorted(listed) == sorted(
        (r["env"], r["op"], r["impl"], "2") for r in rows[: len(rows) // 2]
    )
    assert f"{len(rows)} measurements of {len(rows) // 2} cells would go to out." in shown.err
    assert "triton_kernel/scaling.py" in shown.out
    assert "stub-python, and install nothing" in shown.out


def test_a_gpu_run_needs_no_gpu_and_shows_both_runners_that_it_might_take(dry_run):
    text = dry_run("run").out
    assert {cell[0].partition("-")[0] for cell in cells_in(text)} >= {"torch", "vllm", "sglang"}
    assert re.search(r"vllm-\S+ +docker +It is not available here: no Docker engine", text)
    assert re.search(r"vllm-\S+ +venv +Download \d{3} packages \(vllm 0\.\S+, torch .*venvs/", text)
    assert re.search(r"venv +Download .*, compile transformer.engine", text)


def test_a_release_is_not_locked_and_no_program_or_index_is_asked(dry_run, monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("a dry run reached outside")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(subprocess, "Popen", refuse)
    text = dry_run("run", "vllm-0.34.0", "--suite=fp8-gemm", "--runner=venv").out
    assert "If the index has it, lock it, starting from vllm-0.35.0." in text
    assert "vllm/deepgemm" in text


def test_a_release_that_is_too_old_for_the_adapters_is_refused(capsys):
    assert cli.main(["run", "torchao-0.10.0", "--dry-run"]) == 2
    assert "the oldest that they can call is torchao-0.15.0" in capsys.readouterr().err


def test_an_environment_that_is_built_needs_nothing(dry_run):
    (env,) = load_matrix().select(["torch"])
    python = VenvRunner(env.name, read_lock(env)).python
    python.parent.mkdir(parents=True)
    python.touch()
    assert "Download" in dry_run(*QUANT, "--device=cpu").out
    (python.parents[1] / ".complete").touch()
    assert f"Nothing: {python.parents[1]} is built." in dry_run(*QUANT, "--device=cpu").out


def test_resuming_lists_what_is_missing_and_mends_nothing(tmp_path, dry_run):
    run = [*QUANT, "--impl=torch/compiled", "--out=out", *ON_STUB]
    assert cli.main(run) == 0
    assert "0 measurements of 0 cells" in dry_run(*run, "--resume").err
    (file,) = (tmp_path / "out").glob("torch-*.jsonl")
    file.write_bytes(file.read_bytes()[:-20])

    assert [cell[3].split()[0] for cell in cells_in(dry_run(*run, "--resume").out)] == ["2x128"]
    assert "its plan differs" in dry_run(*run, "--resume", "--shape=3x128", status=2).err
    assert "already holds run.jsonl" in dry_run(*run, status=2).err


def test_slurm_gets_no_job(dry_run):
    shown = dry_run(*QUANT, "--slurm-jobs=2", "--slurm-partition=gpu")
    assert re.search(r"an array of up to 2 to Slurm, with --partition=gpu .*--time=60", shown.err)
    assert "docker" not in shown.out


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--impl=nobody/*", "matches none of"),
        ("--baseline=nobody/*", "matches none of"),
        ("--python=/absent", "is not an executable file"),
        ("--slurm-time=soon", "is not MINUTES"),
    ],
)
def test_it_refuses_what_the_run_would(dry_run, option, message):
    assert message in dry_run(*QUANT, option, status=2).err


def test_it_names_the_backends_that_wait_for_slow(dry_run):
    said = dry_run("run", "vllm", "--suite=moe", "--quick").err
    assert "which --slow adds: vllm/flashinfer-cutlass, vllm/humming." in said


def test_tune_lists_each_layer_and_what_it_would_install(dry_run):
    shown = dry_run("tune", "DeepSeek-V3", "sglang", "--tp-sizes=8", "--m=1", "--m=64", "--out=t")
    table = re.sub(" +", " ", shown.out)
    assert "\nexperts n=256,k=7168,experts=256,top_k=8 fp8-block 1, 64\n" in table
    assert " n=256,k=7168,experts=257,top_k=9 fp8-block 1, 64\n" in table
    assert " venv Download " in table
    assert "under --moe-runner-backend triton, would go to t." in shown.err


def test_tune_on_the_cpu_is_refused_before_an_engine_is_installed(capsys, tmp_path):
    assert cli.main(["tune", "Qwen3-30B-A3B-FP8", "--device=cpu"]) == 2
    assert "--device cpu can tune nothing" in capsys.readouterr().err
    assert not (tmp_path / "cache/venvs").exists()


def test_advise_lists_only_the_flags_that_the_model_has_layers_for(dry_run):
    experts, dense = (
        dry_run("advise", model, "vllm").err for model in ("Qwen3-30B-A3B-FP8", "Qwen3-8B")
    )
    assert "It would try --moe-backend: triton, deep_gemm, " in experts
    assert "it would raise --compilation-config.max_prefill_cudagraph_capture_tokens or" in experts
    assert "It would try --attention-backend: FLASH_ATTN, TRITON_ATTN\n" in dense
    assert "--moe-backend" not in dense
