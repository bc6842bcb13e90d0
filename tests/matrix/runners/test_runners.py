"""What runners ask of an engine. test_containers.py runs the real one."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
from docker.errors import APIError

from narrowbench.harness.records import jsonl
from narrowbench.harness.records.job import EVENTS_FILE, Finished, Job, Ready
from narrowbench.harness.records.reasons import Reason
from narrowbench.harness.records.results import METHODS, Measurement
from narrowbench.matrix import cli
from narrowbench.matrix.base import source
from narrowbench.matrix.base.errors import SetupError, UsageError
from narrowbench.matrix.catalog.environments.locks import Lock, read_lock
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.downloads import cubins
from narrowbench.matrix.runners import (
    HostGpu,
    Installation,
    Launch,
    apptainer,
    docker_engine,
    gpu_trial,
    podman,
    recipe,
)
from narrowbench.matrix.runners.choice import choose_runners, parse_interpreters
from narrowbench.matrix.runners.container import container_settings
from narrowbench.matrix.runners.local import ExistingRunner, VenvRunner
from tests.support import fake_nvml, records, script

HOPPER = HostGpu("GPU-1", "H100", "9.0")
CHOSEN = fake_nvml.UUIDS[1]
MATRIX = load_matrix()
TORCH, VLLM = MATRIX.select(["torch", "vllm"])


class FakeContainer:
    """Finishes one cell and then never exits. Waiting for it raises the given exceptions."""

    def __init__(self, settings, waits, start_error):
        self.settings, self.calls = settings, []
        self._waits, self._start_error = iter(waits), start_error

    def attach(self, **options):
        return [b"compiling a kernel\n"]

    def start(self):
        if self._start_error:
            raise self._start_error
        exchange = Path(self.settings["mounts"][1]["Source"])
        job = Job.read(exchange)
        row = Measurement.pending(job.cells[0], METHODS[job.device], job.run)
        markers = {"python_full_version": "3.12.1"}
        for event in (
            Ready(gpu=None, cuda=None, nvcc=None, packages={}, markers=markers),
            Finished(row=row.ended("unsupported", Reason.of("error", message="finished in time"))),
        ):
            jsonl.append(exchange / EVENTS_FILE, event)

    def wait(self, timeout, condition=None):
        if condition != "removed":
            raise next(self._waits)

    def kill(self):
        self.calls.append("kill")

    def remove(self, force):
        self.calls.append("remove")


class FakeEngine:
    def __init__(self, waits=(KeyboardInterrupt,), start_error=None):
        self.created = []
        self.images = SimpleNamespace(get=lambda tag: SimpleNamespace(id="sha256:" + "1" * 64))

        def create(**settings):
            self.created.append(FakeContainer(settings, waits, start_error))
            return self.created[-1]

        self.containers = SimpleNamespace(create=create, list=lambda *_, **options: [])

    def info(self):
        return {"SecurityOptions": []}


@pytest.fixture(autouse=True)
def the_trial_passes(monkeypatch):
    """test_gpu_trial.py runs it."""
    monkeypatch.setattr(gpu_trial, "working_request", lambda *_: "--gpus")


@pytest.fixture
def run_on(monkeypatch, tmp_path):
    def run(engine, *options):
        fake_nvml.install(monkeypatch.setattr)
        monkeypatch.setattr(docker_engine, "connect", lambda: engine)
        monkeypatch.setattr(cubins, "is_needed", lambda lock: False)  # That takes a container too.
        return cli.main(["run", "vllm", "--quick", f"--out={tmp_path}", *options])

    return run


def test_the_gpu_is_requested_by_uuid_and_the_hosts_numbering_stays_out(run_on, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    run_on(engine := FakeEngine())
    settings = engine.created[0].settings
    (request,) = settings["device_requests"]
    assert (request["DeviceIDs"], request["Capabilities"]) == ([fake_nvml.UUIDS[1]], [["gpu"]])
    visible = {k: v for k, v in settings["environment"].items() if "VISIBLE_DEVICES" in k}
    assert visible == {"CUDA_VISIBLE_DEVICES": fake_nvml.UUIDS[1]}
    assert settings["network_mode"] == "none"


@pytest.mark.parametrize(
    ("way", "asked"),
    [
        ("--device nvidia.com/gpu=UUID", [None, None, ("cdi", f"nvidia.com/gpu={CHOSEN}")]),
        ("--device nvidia.com/gpu=all", [None, None, ("cdi", "nvidia.com/gpu=all")]),
        ("--runtime nvidia", ["nvidia", CHOSEN]),
    ],
)
@pytest.mark.slow
def test_workers_ask_for_the_gpu_in_the_way_that_passed_the_trial(run_on, monkeypatch, way, asked):
    monkeypatch.setattr(gpu_trial, "working_request", lambda *_: way)
    run_on(engine := FakeEngine(), "--gpu=1")
    settings = engine.created[0].settings
    variables = settings["environment"]
    devices = [(item["Driver"], *item["DeviceIDs"]) for item in settings.get("device_requests", [])]
    assert [settings.get("runtime"), variables.get("NVIDIA_VISIBLE_DEVICES"), *devices] == asked
    assert variables["CUDA_VISIBLE_DEVICES"] == CHOSEN


def settings_for(rootless=False):
    launch = Launch(Path("/s"), Path("/e"), Path("/jit"), Path("/e/log"), HOPPER)
    return container_settings("sha256:1", launch, rootless=rootless)


def test_the_container_runs_as_the_caller_with_a_name_and_a_writable_home(monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 12345)
    monkeypatch.setattr(os, "getgid", lambda: 678)
    settings = settings_for()
    variables = settings["environment"]
    writable = [mount["Target"] for mount in settings["mounts"] if not mount["ReadOnly"]]
    assert settings["user"] == "12345:678"
    assert variables["USER"]
    assert variables["HOME"] in writable
    assert variables["TORCHINDUCTOR_CACHE_DIR"].startswith(variables["HOME"])
    assert settings_for(rootless=True)["user"] == "0:0"


def test_the_images_entry_point_and_shared_memory_are_overridden():
    settings = settings_for()
    assert settings["entrypoint"] == ["/opt/env/bin/python"]
    assert settings["shm_size"] == "2g"


def test_podman_and_apptainer_get_the_gpu_by_uuid():
    launch = Launch(Path("/s"), Path("/e"), Path("/jit"), Path("/e/log"), HOPPER)
    assert "--device=nvidia.com/gpu=GPU-1" in podman.run_command_line("1", launch)
    line = apptainer.exec_command_line(Path("/image.sif"), launch)
    assert line.index("--nv") < line.index("/image.sif") < line.index("CUDA_VISIBLE_DEVICES=GPU-1")


def test_apptainer_pulls_the_default_base_by_its_digest_alone(monkeypatch):
    monkeypatch.delenv("NARROWBENCH_BASE_IMAGE", raising=False)
    digest = recipe.base_image().partition("@")[2]
    assert apptainer.base_source(recipe.base_image()) == ("docker", f"python@{digest}")
    assert len(digest) == len("sha256:") + 64


def test_jit_caches_are_keyed_by_image_id_and_architecture():
    first, rebuilt = Installation("1" * 64), Installation("2" * 64)
    blackwell, other_hopper = HostGpu("GPU-2", "B200", "10.0"), HostGpu("GPU-3", "H200", "9.0")
    caches = [first.jit_cache(HOPPER), rebuilt.jit_cache(HOPPER), first.jit_cache(blackwell)]
    assert len(set(caches)) == 3
    assert first.jit_cache(other_hopper) == caches[0]


def test_the_container_mounts_the_cache_of_its_image(run_on, private_cache):
    run_on(engine := FakeEngine())
    sources = [mount["Source"] for mount in engine.created[0].settings["mounts"]]
    assert str(private_cache / "jit" / f"{'1' * 16}-sm90") in sources


def test_a_reinstall_at_the_same_version_gets_a_new_cache(tmp_path):
    info = tmp_path / "site/kernels-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: kernels\nVersion: 1.0\n")
    python = script(tmp_path / "py", f'PYTHONPATH={info.parent} exec {sys.executable} -S "$@"')
    source.stage_harness(tmp_path / "stage")
    caches = []
    for build in ("old", "old", "new"):
        (info / "RECORD").write_text(f"kernels.so,sha256={build},1\n")
        caches.append(ExistingRunner(python).install(tmp_path / "stage", print).jit_cache(HOPPER))
    assert caches[0] == caches[1] != caches[2]


@pytest.mark.parametrize("error", [requests.ReadTimeout, requests.ConnectionError])
def test_a_container_that_never_exits_is_killed_and_removed(run_on, tmp_path, error):
    engine = FakeEngine(waits=iter(lambda: error, None))
    assert run_on(engine, "--timeout=0.05", "--suite=fp8-gemm", "--impl=vllm/triton") == 1
    statuses = [row["status"] for row in records(tmp_path, "measurement")]
    assert statuses == ["unsupported", "timeout"] * 3
    assert [container.calls for container in engine.created] == [["kill", "remove"]] * 3
    assert (tmp_path / "logs/vllm-0.36.0.log").read_text() == "compiling a kernel\n" * 3


def test_an_interrupt_removes_the_container_and_keeps_logs_and_rows(run_on, tmp_path):
    assert run_on(engine := FakeEngine(waits=[KeyboardInterrupt])) == 130
    assert engine.created[0].calls == ["kill", "remove"]
    assert [row["reason"] for row in records(tmp_path, "measurement")] == ["finished in time"]
    assert (tmp_path / "logs/vllm-0.36.0.log").read_text() == "compiling a kernel\n"


def test_a_container_that_fails_to_start_is_removed(run_on, tmp_path):
    assert run_on(engine := FakeEngine(start_error=APIError("could not select device driver"))) == 1
    assert engine.created[0].calls == ["kill", "remove"]
    assert "could not select device driver" in records(tmp_path, "measurement")[0]["reason"]


def refuse_connection():
    raise SetupError("no Docker engine answers")


@pytest.mark.parametrize(
    ("connect", "gpu", "kind", "said"),
    [
        (FakeEngine, HOPPER, "docker", None),
        (refuse_connection, HOPPER, "venv", "no Docker engine answers"),
        (FakeEngine, None, "venv", "CPU run"),
    ],
)
def test_venv_is_chosen_and_announced_when_no_engine_reaches_a_gpu(
    monkeypatch, connect, gpu, kind, said
):
    monkeypatch.setattr(docker_engine, "connect", connect)
    monkeypatch.setenv("PATH", "")
    messages = []
    locks = {TORCH.name: read_lock(TORCH)}
    assert choose_runners("auto", locks, {}, gpu, messages.append)[TORCH.name].kind == kind
    assert [said in message for message in messages] == ([True] if said else [])


def test_docker_that_was_asked_for_never_falls_back(monkeypatch):
    monkeypatch.setattr(docker_engine, "connect", refuse_connection)
    with pytest.raises(SetupError, match="no Docker engine"):
        choose_runners("docker", {TORCH.name: Lock("")}, {}, HOPPER, print)


def test_the_image_is_rebuilt_when_the_lock_or_the_base_changes(monkeypatch):
    monkeypatch.delenv("NARROWBENCH_BASE_IMAGE", raising=False)
    tags = [recipe.image_tag(TORCH.name, Lock(text)) for text in ("a==1", "a==1", "a==2")]
    monkeypatch.setenv("NARROWBENCH_BASE_IMAGE", "other")
    assert tags[0] == tags[1]
    assert len({*tags, recipe.image_tag(TORCH.name, Lock("a==1"))}) == 3


def test_a_named_interpreter_beats_the_bare_one_and_links_are_not_followed(tmp_path):
    (link := tmp_path / "my env=1/python").parent.mkdir()
    link.symlink_to(sys.executable)
    chosen = parse_interpreters(
        [f"vllm={sys.executable}", str(link)], "auto", MATRIX.full_name, [TORCH, VLLM]
    )
    assert chosen == {TORCH.name: link, VLLM.name: Path(sys.executable)}
    with pytest.raises(UsageError, match=r"twice for vllm-0\.36\.0"):
        parse_interpreters(
            [f"vllm={link}", f"vllm-0.36.0={link}"], "auto", MATRIX.full_name, [VLLM]
        )


def test_a_venv_refuses_a_wheel_whose_hash_differs_from_the_lock(tmp_path):
    lock = Lock(f"six==1.16.0 --hash=sha256:{'0' * 64}\n")
    for _ in range(2):  # The failed install must not pass for a finished one.
        with pytest.raises(SetupError, match=r"(?i)hash mismatch"):
            VenvRunner(TORCH.name, lock).install(tmp_path, print)
