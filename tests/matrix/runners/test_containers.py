"""A real Docker engine and real images. NARROWBENCH_TEST_IMAGES names the environments."""

import shutil
import signal
from pathlib import Path

import pytest

from narrowbench.matrix.base import source
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.runners import Launch, docker_engine
from narrowbench.matrix.runners.container import container_settings
from tests.support import (
    ROOT,
    checkout_with_kernels,
    contenders,
    copy_checkout,
    edit,
    narrowbench,
    processes_with,
    records,
    start_narrowbench,
    wait_until,
)
from tests.support.engines import build_image

IN_DOCKER = ["run", "torch", "--suite", "fp8-gemm", "--device", "cpu", "--runner", "docker"]
ONE_CASE = [*IN_DOCKER, "--shape", "16x256x256", "--impl", "test/*"]


pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("images")]


def test_the_harness_runs_in_the_image_through_to_a_report(tmp_path, image_id, containers):
    result = narrowbench(*IN_DOCKER, "--out", tmp_path)

    (process,) = records(tmp_path, "process")
    assert result.returncode == 0, result.stderr
    assert (process["runner"], process["image_id"]) == ("docker", image_id)
    assert [item for item in process["lock_differences"] if item["locked"]] == []
    assert len(records(tmp_path, "measurement", impl="torch/emulated", status="ok")) == 3
    assert image_id[7:19] in (tmp_path / "report.md").read_text()
    assert containers() == []


def test_a_users_kernel_runs_in_the_image(tmp_path, image_id):
    options = ["--suite=fp8-quant", "--impl=mine/*", "--kernel", ROOT / "examples/my_kernel.py"]
    narrowbench(*IN_DOCKER, *options, "--out", tmp_path)
    assert [(row["impl"], row["status"]) for row in contenders(tmp_path)] == [("mine/eager", "ok")]


def test_a_second_build_reuses_the_image(image_id):
    result = narrowbench("build", "torch")
    assert (result.stdout.split()[1], result.stderr) == (image_id, "")


def test_a_crash_and_a_hang_each_cost_one_cell_and_no_container(tmp_path, image_id, containers):
    root, out = checkout_with_kernels(tmp_path, "segfaults", "hangs", "correct"), tmp_path / "out"
    narrowbench(*ONE_CASE, "--timeout", 15, "--out", out, root=root)

    assert [row["status"] for row in contenders(out)] == ["error", "timeout", "ok"]
    assert "about to hang" in (out / "logs/torch-2.16.0.log").read_text()
    assert containers() == []


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_no_container_outlives_the_host(tmp_path, image_id, containers, stop):
    root = checkout_with_kernels(tmp_path, "hangs")
    host = start_narrowbench(*ONE_CASE, "--out", tmp_path / "out", root=root)
    wait_until(lambda: processes_with("hung-compiler /narrowbench"))
    assert len(containers()) == 1
    host.send_signal(stop)
    host.wait()
    wait_until(lambda: not containers())


def run_in(image_id, folder, program, **overrides):
    """Run a program with a worker's settings, in place of the worker."""
    stage, exchange, cache = (folder / name for name in ("stage", "exchange", "cache"))
    source.stage_harness(stage)
    shutil.copy(Path(__file__).with_name("in_image") / program, stage / "__main__.py")
    for writable in (exchange, cache):
        writable.mkdir()
        writable.chmod(0o777)
    launch = Launch(stage, exchange, cache, exchange / "log", gpu=None)
    settings = container_settings(image_id, launch, rootless=False) | {"auto_remove": False}
    container = docker_engine.connect().containers.run(**settings | overrides, detach=True)
    try:
        status, output = container.wait(timeout=3000)["StatusCode"], container.logs().decode()
    finally:
        container.remove(force=True)
    assert status == 0, output
    return output


def test_a_user_with_no_passwd_entry_can_use_torchs_caches_and_has_no_network(tmp_path, image_id):
    output = run_in(image_id, tmp_path, "as_stranger.py", user="12345:12345")
    assert "interfaces: ['lo']" in output
    assert (tmp_path / "cache/inductor").stat().st_uid == 12345


@pytest.mark.parametrize(
    ("env", "nvcc"), [("vllm", "13.0"), ("sglang", "13.0"), ("flashinfer", "13.2")]
)
def test_a_vendor_image_compiles_for_hopper(tmp_path, env, nvcc):
    output = run_in(build_image(env), tmp_path, "compile_cuda.py")
    assert f"compiled wgmma for sm_90a with nvcc {nvcc}" in output


@pytest.mark.parametrize("env", [env.names[0] for env in load_matrix().environments()])
@pytest.mark.usefixtures("kept_jit_cache")
def test_the_contract_check_passes_in_the_image(tmp_path, env):
    build_image(env)
    root = copy_checkout(tmp_path)
    if env == "torch":
        # These two reach every adapter, and test_own_kernels.py compiles for Ampere and 10.0.
        edit(
            root / "matrix/commands/contract/__init__.py",
            '"8.0", "8.6", "8.9", "9.0", "10.0"',
            '"9.0"',
        )
    result = narrowbench("contract", env, "--runner", "docker", root=root)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " ok " in result.stdout
