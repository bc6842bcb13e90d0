from dataclasses import asdict

import pynvml
import pytest

from narrowbench.harness.timing.nvml import Monitor
from narrowbench.matrix import cli
from narrowbench.matrix.base.errors import NoGpuError, UsageError
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.execution.gpus import choose_gpu
from tests.support import fake_nvml, records
from tests.support.fake_nvml import MIG_UUID, ON_THE_CPU, UUIDS, python_with


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    fake_nvml.install(monkeypatch.setattr)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "uuid"),
    [
        ("1,0", UUIDS[1]),
        (" 0 , 1", UUIDS[0]),
        (f"{UUIDS[1]},{UUIDS[0]}", UUIDS[1]),
        ("GPU-bbbb", UUIDS[1]),
        (MIG_UUID, MIG_UUID),
    ],
    ids=["index", "spaces", "uuid", "prefix", "slice"],  # The UUIDs differ between processes.
)
def test_the_first_visible_device_is_chosen(monkeypatch, visible, uuid):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpu = choose_gpu()
    assert (gpu.uuid, gpu.capability) == (uuid, "9.0")


@pytest.mark.parametrize("visible", ["", "-1", "2", "GPU-", "GPU-ffff", "MIG-ffff"])
def test_a_hidden_or_unknown_device_is_never_replaced_by_another(monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(NoGpuError):
        choose_gpu()


def test_the_gpu_option_wins_and_is_validated(monkeypatch):
    assert choose_gpu().uuid == UUIDS[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert choose_gpu("1").uuid == UUIDS[1]
    with pytest.raises(UsageError, match="none of the 2 GPUs"):
        choose_gpu("5")


def test_a_worker_finds_its_card_by_the_uuid_that_cuda_gives():
    cards = [Monitor(uuid[4:]).describe("Fake GPU", (9, 0)) for uuid in (*UUIDS, MIG_UUID)]
    assert [card.power_limit_w for card in cards] == [700, 400, 400]
    assert len({card.card for card in cards}) == 3


def readings():
    monitor = Monitor(UUIDS[0][4:])
    found = asdict(monitor.describe("Fake GPU", (9, 0))) | asdict(monitor.clocks())
    del found["measured_mhz"], found["l2_bytes"]  # The timer's and CUDA's, not NVML's.
    return found


def test_readings_have_their_units():
    found = readings()
    assert (found["power_w"], found["sm_mhz"], found["driver"]) == (123.5, 1200, "535.10")
    assert found["throttle_reasons"] == ["power cap"]
    assert (found["peak_gb_s"], found["other_processes"]) == (2534.4, 1)


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION])
@pytest.mark.parametrize(
    ("query", "fields"),
    [
        ("nvmlSystemGetDriverVersion", ["driver"]),
        ("nvmlDeviceGetMemoryInfo", ["memory_bytes"]),
        ("nvmlDeviceGetEnforcedPowerLimit", ["power_limit_w"]),
        ("nvmlDeviceGetMaxClockInfo", ["max_sm_mhz", "max_memory_mhz", "peak_gb_s"]),
        ("nvmlDeviceGetMemoryBusWidth", ["peak_gb_s"]),
        ("nvmlDeviceGetComputeRunningProcesses", ["other_processes"]),
        ("nvmlDeviceGetClockInfo", ["sm_mhz", "memory_mhz"]),
        ("nvmlDeviceGetPowerUsage", ["power_w"]),
        ("nvmlDeviceGetTemperature", ["temperature_c"]),
        ("nvmlDeviceGetCurrentClocksEventReasons", ["throttle_reasons"]),
    ],
)
def test_a_refused_query_nulls_only_its_own_fields(monkeypatch, query, fields, code):
    complete = readings()
    assert None not in complete.values()
    monkeypatch.setattr(pynvml, query, fake_nvml.raising(code))
    assert readings() == complete | dict.fromkeys(fields)


def test_without_a_gpu_a_run_stops_before_it_builds_or_writes(
    monkeypatch, tmp_path, private_cache, capsys
):
    monkeypatch.setattr(pynvml, "nvmlInit", fake_nvml.raising(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    monkeypatch.chdir(tmp_path)
    assert cli.main(["run", "sglang", "vllm"]) == 1
    message = capsys.readouterr().err
    assert "no NVIDIA driver" in message
    assert "narrowbench run torch --device cpu" in message
    assert [*tmp_path.iterdir(), *private_cache.iterdir()] == []


@pytest.mark.slow
def test_a_driver_clash_is_one_failure_and_other_environments_still_run(tmp_path, capsys):
    clashing = python_with(tmp_path, "clashing", "torch.cuda.init = clash")
    working = python_with(tmp_path, "working", ON_THE_CPU)
    # The stand-in device is a CPU, which would take minutes over a GPU's ceilings.
    matrix = load_matrix().model_copy(update={"ceilings": []})
    out = tmp_path / "out"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("narrowbench.matrix.planning.run_spec.open_matrix", lambda _: matrix)
        pythons = [f"--python=vllm={clashing}", f"--python=torch={working}"]
        status = cli.main(
            [
                "run",
                "vllm",
                "torch",
                "--suite=fp8-gemm",
                "--shape=16x128x128",
                *pythons,
                f"--out={out}",
            ]
        )

    failed = records(out, "measurement", env="vllm-0.36.0")
    (reason,) = {row["reason"] for row in failed}
    assert status == 1
    assert [row["status"] for row in failed] == ["error"] * 5
    assert "host driver 535.10 and this environment's CUDA 13.0: Error 803" in reason
    assert capsys.readouterr().err.count("Error 803") == 1
    assert records(out, "measurement", impl="torch/emulated")[0]["status"] == "ok"
