"""Whether Docker reaches a GPU, on a real engine that has none."""

import subprocess

import pytest
from docker.types import Mount

from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.catalog.environments.locks import Lock
from narrowbench.matrix.runners import HostGpu, docker_engine, gpu_trial
from narrowbench.matrix.runners.choice import choose_runners
from narrowbench.matrix.runners.gpu_requests import GPU_REQUESTS
from tests.support.engines import BASE

ABSENT = HostGpu("GPU-absent", "H100", "9.0")
DRIVER = """
#include <cstdlib>
#include <cstring>
extern "C" int cuInit(unsigned) {
  return strcmp(getenv("CUDA_VISIBLE_DEVICES"), "GPU-present") ? 100 : 0;
}
"""


@pytest.fixture
def client(base_archive, containers, monkeypatch):
    monkeypatch.setenv("NARROWBENCH_BASE_IMAGE", BASE)
    yield docker_engine.connect()
    assert containers() == []


def test_auto_goes_on_to_venv_with_each_refusal_and_docker_itself_stops(client):
    said, locks = [], {"small": Lock("")}
    assert choose_runners("auto", locks, {}, ABSENT, said.append)["small"].kind == "venv"
    first, *refusals = said[0].splitlines()
    assert first.startswith("Using the venv runner, as Docker cannot reach the GPU")
    assert [line.strip().partition(": ")[0] for line in refusals] == list(GPU_REQUESTS)
    assert "http" not in said[0]
    with pytest.raises(SetupError, match="Docker cannot reach the GPU"):
        choose_runners("docker", locks, {}, ABSENT, print)


def test_a_container_that_starts_counts_only_if_cuda_finds_the_card(client, monkeypatch, tmp_path):
    compile_driver = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile_driver, input=DRIVER, text=True, check=True)
    start = gpu_trial.start_container

    def with_the_driver(client, settings, log):
        settings["mounts"].append(Mount("/driver", str(tmp_path), type="bind"))
        return start(client, settings, log)

    monkeypatch.setattr(gpu_trial, "start_container", with_the_driver)
    requests = {
        "empty": lambda uuid: {},
        "whole": lambda uuid: {"environment": {"LD_LIBRARY_PATH": "/driver"}},
    }
    monkeypatch.setattr(gpu_trial, "GPU_REQUESTS", requests)
    present = HostGpu("GPU-present", "H100", "9.0")
    assert gpu_trial.working_request(client, present, ["narrowbench/unbuilt:1"]) == "whole"
    with pytest.raises(SetupError, match=r"empty: .*libcuda.*\n  whole: .* error 100"):
        gpu_trial.working_request(client, ABSENT, [])
