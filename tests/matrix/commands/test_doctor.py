"""`doctor`, with a fake driver and the real compiler, disks and workers."""

import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from narrowbench.matrix import cli
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.catalog.environments.locks import Lock, read_lock
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.commands.doctor import gpu_checks, host_checks, toolchain_checks
from narrowbench.matrix.execution.gpus import choose_gpu, claim
from narrowbench.matrix.runners import docker_engine, gpu_trial, pythons
from narrowbench.matrix.runners.local import ExistingRunner
from tests.support import fake_nvml, script
from tests.support.fake_nvml import ON_THE_CPU, python_with

TORCH = "torch-2.11.0"


def no_way(*arguments):
    raise SetupError("no device driver")


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Gives the exit status, and each check's status, finding and fix. All is well at first."""
    fake_nvml.install(monkeypatch.setattr)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 13000)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda handle: [])
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=20 * 10**9))
    # Neither an index nor a registry is asked. The runners' tests cover both steps.
    monkeypatch.setattr(pythons.PythonSearch, "_try_install", lambda self, target: None)
    monkeypatch.setattr(pythons, "TESTED", (pythons.HOST,))
    monkeypatch.setattr(gpu_trial, "working_request", no_way)

    def run(*arguments):
        status = cli.main(["doctor", *map(str, arguments or [TORCH, "--runner=venv"])])
        lines = capsys.readouterr().out.splitlines()[4:]
        rows = [[*re.split(r"  +", line.strip()), ""] for line in lines if line]
        assert all(row[3] for row in rows if row[1] != "ok"), "a fault has no fix"
        return status, {row[0]: " | ".join(row[1:4]) for row in rows}

    return run


def test_a_sound_machine_passes_and_nothing_is_installed(doctor, private_cache):
    status, found = doctor()
    assert status == 0
    assert found["Driver for torch-2.11.0"].startswith("ok | it has CUDA 13.0, and the driver 13.0")
    assert found["Compiler"].startswith("ok | g++ ")
    assert list(private_cache.iterdir()) == []


def test_the_driver_is_held_against_each_environments_cuda(doctor, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 12040)
    status, found = doctor("vllm", "sgl-kernel")
    assert status == 1
    assert re.match(r"failed .* driver 12\.4 \| Upgrade .* 580", found["Driver for vllm-0.36.0"])
    assert found["Driver for sgl-kernel-0.3.21"].startswith("warning | it has CUDA 12.8")
    assert all(gpu_checks.locked_cuda(read_lock(env)) for env in load_matrix().environments())


def test_without_a_driver_the_other_checks_still_run(doctor, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", fake_nvml.raising(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    status, found = doctor()
    assert (status, found["Compiler"][:2]) == (1, "ok")
    assert "failed | no NVIDIA driver was found" in found["GPU"]
    assert "other makers are not supported" in found["GPU"]


def test_other_processes_fail_but_another_narrowbench_is_waited_for(doctor, monkeypatch):
    others = [SimpleNamespace(pid=41)]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda handle: others)
    status, found = doctor()
    assert (status, found["Other processes on GPU-aaaa1111"][:15]) == (1, "failed | PID 41")
    with claim(choose_gpu(), print):
        assert doctor()[0] == 0


def test_the_disk_must_hold_what_is_not_yet_built(doctor):
    status, found = doctor("vllm", "sglang", "--runner=venv")
    assert status == 1
    assert re.match("failed .* 26 GB needed .* NARROWBENCH_CACHE", found["Disk for the cache"])


def test_a_missing_compiler_or_header_is_named(doctor, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(pythons, "has_headers", lambda python: False)
        assert "Python.h is missing | Install python3-dev" in doctor()[1][f"Python for {TORCH}"]
    monkeypatch.setenv("PATH", "")
    assert "| Install g++" in doctor()[1]["Compiler"]


def test_an_engine_without_gpu_access_fails_only_if_it_is_the_runner(doctor, monkeypatch, tmp_path):
    script(tmp_path / "podman", "exit 0")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(host_checks, "CDI_FOLDERS", [tmp_path])
    assert doctor()[1]["GPU access from podman"].startswith("warning")
    monkeypatch.setattr(
        "narrowbench.matrix.runners.podman.PodmanRunner.is_built", lambda self: False
    )
    status, found = doctor("torch", "--runner=podman")
    assert (status, "nvidia-ctk cdi generate" in found["GPU access from podman"]) == (1, True)
    (tmp_path / "nvidia.yaml").write_text("kind: nvidia.com/gpu\n")
    assert doctor("torch", "--runner=podman")[0] == 0


def test_docker_is_tried_and_fails_only_if_it_was_asked_for(doctor, monkeypatch, tmp_path):
    script(tmp_path / "docker", "exit 1")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(docker_engine, "connect", lambda: None)
    for runner, status, word in (("auto", 0, "warning"), ("docker", 1, "failed")):
        ended, found = doctor("torch", f"--runner={runner}")
        assert ended == status
        assert re.match(f"{word} .* no device driver .* Toolkit", found["GPU access from docker"])


def test_wheels_that_fit_no_python_here_are_a_failure(doctor, monkeypatch):
    def rehearse(self, target):
        return None if re.search("manylinux_2_(3[4-9]|40)", target[-1]) else "No solution found"

    monkeypatch.setattr(pythons.PythonSearch, "_try_install", rehearse)
    status, found = doctor()
    assert (status, "need glibc 2.34" in found[f"Python for {TORCH}"]) == (1, True)


def test_a_glibc_too_new_for_the_locked_nvcc_is_found_before_installing(monkeypatch, tmp_path):
    monkeypatch.setenv("CPATH", str(tmp_path))
    old, new = (Lock(f"nvidia-cuda-nvcc=={version}\n") for version in ("13.0.88", "13.2.86"))
    (tmp_path / "math.h").write_text("")
    assert toolchain_checks.nvcc_to_come("env", old) == []
    (tmp_path / "math.h").write_text('extern "C" double rsqrt(double) noexcept(true);')
    (finding,) = toolchain_checks.nvcc_to_come("env", old)
    assert finding.status == "failed"
    assert finding.detail.startswith("glibc is too new for nvcc 13.0")
    assert toolchain_checks.nvcc_to_come("env", new) == []


@pytest.mark.parametrize(
    ("compiling", "status", "detail"),
    [
        ("grep -q __global__ $3", "ok", "nvcc 13.0.88 compiled a file"),
        ("echo 'a.h: error: x'; echo 1 error; exit 2", "failed", "cannot compile: a.h: error: x"),
    ],
)
def test_an_installed_nvcc_compiles_a_file(monkeypatch, tmp_path, compiling, status, detail):
    (tmp_path / "bin").mkdir()
    script(tmp_path / "bin/nvcc", f"[ $1 = --version ] && exec echo V13.0.88\n{compiling}")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    (finding,) = toolchain_checks.nvcc("env", ExistingRunner(Path(sys.executable)))
    assert (finding.status, finding.detail.endswith(detail)) == (status, True)


def test_restricted_counters_are_a_warning_for_all_but_root(monkeypatch, tmp_path):
    (tmp_path / "params").write_text("Mobile: 1\nRmProfilingAdminOnly: 1\n")
    monkeypatch.setattr(host_checks, "DRIVER_PARAMETERS", tmp_path / "params")
    for user, is_restricted in ((1000, True), (0, False)):
        monkeypatch.setattr(os, "geteuid", lambda user=user: user)
        assert ("RestrictProfilingToAdminUsers=0" in host_checks.profiler().fix) == is_restricted


@pytest.mark.slow
def test_an_environment_that_exists_must_run_a_kernel(doctor, tmp_path):
    hardware = f"{ON_THE_CPU}; torch.cuda.get_device_name = lambda: 'Fake GPU'"
    working = python_with(tmp_path, "working", hardware)
    clashing = python_with(tmp_path, "clashing", "torch.cuda.init = clash")
    status, found = doctor("torch", "vllm", f"--python=torch={working}", f"--python={clashing}")
    assert status == 1
    assert "ok | the existing runner ran a kernel on the Fake GPU" in found["GPU in torch-2.16.0"]
    assert re.match("failed .* Error 803", found["GPU in vllm-0.36.0"])
    assert sys.executable not in str(found)
