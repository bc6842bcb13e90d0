"""`doctor`, with a fake driver and the real compiler, disks and workers."""

import os
import re
import shutil
import sys
from types import SimpleNamespace

import pynvml
import pytest

from narrowbench.matrix import cli
from narrowbench.matrix.catalog.locks import read_lock
from narrowbench.matrix.catalog.vendors import load_matrix
from narrowbench.matrix.commands.doctor import gpu_checks, host_checks
from narrowbench.matrix.execution.gpus import choose_gpu, claim
from tests.support import fake_nvml, script
from tests.support.fake_nvml import ON_THE_CPU, python_with


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Gives the exit status, and each check's status, finding and fix. All is well at first."""
    fake_nvml.install(monkeypatch.setattr)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 13000)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda handle: [])
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=20 * 10**9))

    def run(*arguments):
        status = cli.main(["doctor", *map(str, arguments or ["torch", "--runner=venv"])])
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
    assert re.match(r"failed .* driver 12\.4 \| Upgrade .* 580", found["Driver for vllm-0.26.0"])
    assert found["Driver for sgl-kernel-0.3.21"].startswith("warning | it has CUDA 12.8")
    assert all(gpu_checks.locked_cuda(read_lock(env)) for env in load_matrix().environments())


def test_without_a_driver_the_other_checks_still_run(doctor, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", fake_nvml.raising(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    status, found = doctor()
    assert (status, found["Compiler"][:2]) == (1, "ok")
    assert "failed | no NVIDIA driver was found" in found["GPU"]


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
        patch.setattr(host_checks.sysconfig, "get_path", lambda name: tmp_path)
        assert "Python.h is missing | Install python3-dev" in doctor()[1]["Compiler"]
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
    assert "ok | the existing runner ran a kernel on the Fake GPU" in found["GPU in torch-2.11.0"]
    assert re.match("failed .* Error 803", found["GPU in vllm-0.26.0"])
    assert sys.executable not in str(found)
