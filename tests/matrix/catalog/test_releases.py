"""A release that no matrix pins, with the real uv and an index in a folder."""

import json
import shutil
import sys

import pytest

from narrowbench.matrix import cli
from narrowbench.matrix.catalog.environments.locks import read_lock
from narrowbench.matrix.catalog.environments.release_locks import LINUX
from narrowbench.matrix.catalog.environments.releases import with_releases
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from tests.support import ON_STUB, contenders, narrowbench, records
from tests.support.engines import SITE
from tests.support.folder_index import FolderIndex

# No real release has these numbers, so none can become built in.
VLLM, TORCH = "vllm-0.34.77", "torch-2.11.77"
CELL = ["--suite=fp8-gemm", "--impl=torch/emulated", "--shape=16x128x128"]
BORROWED = {"borrowed.pth": f"{SITE}\n"}  # The torch that these tests run on.


@pytest.fixture
def index(tmp_path, monkeypatch):
    index = FolderIndex(tmp_path, monkeypatch)
    index.add("ninja", "1.0")
    for name in ("cuda-cccl", "cuda-crt", "cuda-nvcc", "nvvm", "cuda-runtime"):
        index.add(f"nvidia-{name}", "13.0.5", "13.1.5", "13.4.5")
    index.add("torch", "2.11.77", files=BORROWED)
    index.add("torch", "2.13.77", requires=["nvidia-cuda-runtime==13.1.5"])
    index.add("vllm", "0.34.77", requires=["torch==2.13.77"])
    return index


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status = cli.main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


def pins_of(name):
    return read_lock(with_releases(load_matrix(), [name]).select([name])[0]).pins(LINUX)


def test_it_gets_the_nvcc_of_its_own_torch(index):
    pins = pins_of(VLLM)
    assert (pins["vllm"], pins["torch"]) == ("0.34.77", "2.13.77")
    assert (pins["nvidia-cuda-nvcc"], pins["nvidia-nvvm"]) == ("13.1.5", "13.1.5")


def test_one_that_leaves_torch_open_keeps_the_torch_of_the_nearest_pin(index):
    index.add("torch", "2.11.0")
    index.add("torchao", "0.17.77")
    assert pins_of("torchao-0.17.77")["torch"] == "2.11.0"


def test_its_lock_is_kept_until_an_upgrade_and_then_needs_no_index(index, command):
    first = command("lock", VLLM)[1]
    index.add("numpy", "2.1")
    assert command("lock", VLLM)[1] == first
    assert command("lock", VLLM, "--upgrade")[1] != first
    shutil.rmtree(index.folder)
    assert pins_of(VLLM)["numpy"] == "2.1"
    assert f"locked already: {VLLM}" in " ".join(command("list")[1].split())


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("vllm-0.34.78", 2, "no wheel of vllm 0.34.78; try vllm-0.34.77 or vllm-0.77.0"),
        ("vllm-0.77", 2, "vllm-0.77 is spelt vllm-0.77.0"),
        ("vllm-0.77.0", 1, "cannot be locked, so nothing was installed"),
        ("vllm-0.26.77", 2, "its torch 2.7.1 has CUDA 12.6, for which no wheel has nvcc"),
        ("vlm-0.34.77", 2, "unknown environment 'vlm-0.34.77'"),
        ("vllm-0.36", 2, "vllm-0.36 is spelt vllm-0.36.0"),
        ("vlm-0.36.0", 2, "The nearest name is vllm-0.36.0"),
        ("vllm-latest", 2, "name another release as VENDOR-VERSION"),
        ("vllm-1/../x", 2, "unknown environment"),
    ],
)
def test_what_cannot_work_is_refused_before_any_install(
    index, command, tmp_path, private_cache, name, status, message
):
    index.add("vllm", "0.77.0", requires=["absent==1"])
    index.add("vllm", "0.26.77", requires=["torch==2.7.1"])
    index.add("torch", "2.7.1", requires=["nvidia-cuda-runtime-cu12==12.6.1"])
    index.add("nvidia-cuda-runtime-cu12", "12.6.1")
    ended, _, said = command("run", name, "--device=cpu", "--out", tmp_path / "out")
    assert (ended, message in said) == (status, True), said
    assert not (tmp_path / "out").exists()
    assert not [*private_cache.glob("venvs"), *private_cache.glob("releases/*/")]


def test_one_before_the_vendors_oldest_is_refused(index, command, tmp_path):
    index.add("tiny", "1.0", "2.0", "3.0")
    (tmp_path / "m.toml").write_text(
        '[vendors.tiny]\ndefault = "3.0"\noldest = "2.0"\nlibraries = []\nimplementations = []\n'
        'versions."3.0".requires = ["tiny==3.0"]\n'
    )
    own = f"--matrix={tmp_path}/m.toml"
    assert [command("lock", *names, own)[0] for names in ([], ["tiny-2.0"])] == [0, 0]
    status, _, said = command("lock", "tiny-1.0", own)
    assert (status, "the oldest that they can call is tiny-2.0" in said) == (2, True)


def test_without_uv_or_an_index_the_ways_round_are_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "uv", None)
    status, _, said = command("run", VLLM, *ON_STUB)
    assert (status, "vllm+LABEL with --python" in said) == (1, True)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_own_lock(index, command, tmp_path):
    run = ["run", TORCH, *CELL, *ON_STUB, "--out", tmp_path / "out"]
    assert command(*run)[0] == 0
    index.add("numpy", "2.1")
    command("lock", TORCH, "--upgrade")
    assert command(*run, "--resume")[0] == 0
    assert "numpy==2.0" in (tmp_path / f"out/locks/{TORCH}.txt").read_text()
    assert pins_of(TORCH)["numpy"] == "2.1"


@pytest.mark.slow
def test_a_lock_from_another_machine_is_resumed_only_on_trust(
    index, command, tmp_path, monkeypatch
):
    run = ["run", TORCH, *CELL, *ON_STUB, "--out", tmp_path / "out"]
    assert command(*run)[0] == 0
    monkeypatch.setenv("NARROWBENCH_CACHE", str(cache := tmp_path / "elsewhere"))
    status, _, said = command(*run, "--resume")
    assert (status, "not made on this machine" in said, cache.exists()) == (2, True, False)
    assert command(*run, "--resume", "--trust")[0] == 0


@pytest.mark.slow
def test_one_command_goes_from_nothing_to_a_report(index, tmp_path):
    result = narrowbench("run", TORCH, *CELL, "--device=cpu", "--out", out := tmp_path / "out")

    assert result.returncode == 0, result.stderr
    assert [(row["status"], row["evidence"]) for row in contenders(out)] == [("ok", "contract")]
    (process,) = records(out, "process")
    assert (process["runner"], process["packages"]["torch"]) == ("venv", "2.11.77")
    assert "torch==2.11.77 \\\n    --hash=sha256:" in (out / f"locks/{TORCH}.txt").read_text()
    assert TORCH in (out / "report.md").read_text()
    assert narrowbench("reproduce", out, "--dry-run").returncode == 0


@pytest.mark.slow
def test_one_whose_interface_has_moved_is_not_measured(index, command, tmp_path):
    index.add("torchao", "0.17.77", requires=["torch==2.11.77"], files={"torchao/__init__.py": ""})
    cell = ["--suite=nvfp4-quant", "--impl=torchao/compiled", "--device=cpu"]
    for is_first in (True, False):
        status, _, said = command("run", "torchao-0.17.77", *cell, "--out", tmp_path / "out")
        assert (status, "Checking that" in said) == (1, is_first)
        assert "the adapters do not fit torchao-0.17.77, so nothing was measured" in said
        assert "No module named 'torchao.prototype'" in said
        assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_export_carries_its_lock_to_an_offline_host(index, command, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", index.folder.as_uri())
    assert command("export", TORCH, "--out", tmp_path / "carried")[0] == 0
    shutil.rmtree(index.folder)
    monkeypatch.setenv("NARROWBENCH_CACHE", str(tmp_path / "offline"))
    assert command("import", tmp_path / "carried")[0] == 0
    assert pins_of(TORCH)["torch"] == "2.11.77"


def test_outdated_gives_each_default_beside_the_newest_final_release(index, command):
    for env in load_matrix().select([]):
        index.add(env.requires[0].partition("==")[0].partition("[")[0], env.version)
    index.add("vllm", "77.0.0", "78.0.0rc1")
    status, text, _ = command("outdated", "--format=json")
    found, default = {item["vendor"]: item for item in json.loads(text)}, load_matrix().vendors
    assert (status, found.keys()) == (0, default.keys())
    assert found["vllm"] == {
        "vendor": "vllm",
        "package": "vllm",
        "default": default["vllm"].default,
        "newest": "77.0.0",
        "outdated": True,
        "environment": "vllm-77.0.0",
        "error": None,
    }
    assert [found["flashinfer"][key] for key in ("package", "outdated")] == [
        "flashinfer-python",
        False,
    ]
    assert "narrowbench run vllm vllm-77.0.0 --rounds 3" in command("outdated")[1]


def test_outdated_still_answers_for_the_packages_that_the_index_has(index, command):
    status, text, said = command("outdated", "--format=json")
    newest = {item["vendor"]: item["newest"] for item in json.loads(text)}
    assert (status, newest["vllm"], newest["sglang"]) == (1, "0.34.77", None)
    assert "offers no release of sglang" in said
