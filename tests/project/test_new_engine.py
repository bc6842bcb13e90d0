"""An engine with one flag is added by one package and one data file, with no other change."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.matrix.advice.races import tuned
from tests.support import contenders, copy_checkout, narrowbench

TOY = Path(__file__).with_name("toy_engine")
ON_CPU = ["--device=cpu", f"--python=toy={sys.executable}"]
MODEL = {"model_type": "mixtral", "hidden_size": 256, "intermediate_size": 128}
MODEL |= {"num_hidden_layers": 2, "num_attention_heads": 8, "num_local_experts": 4}
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("new engine")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = copy_checkout(tmp_path_factory.mktemp("checkout"))
    shutil.copytree(TOY / "package", root / "harness/adapters/toy")
    shutil.copy(TOY / "toy.toml", root / "matrix/vendors")
    locked = narrowbench("lock", "toy", root=root)
    assert locked.returncode == 0, locked.stderr
    return root


def test_it_is_listed(root):
    listing = narrowbench("list", root=root).stdout
    assert all(name in listing for name in ("toy-1.0", "toy/default", "toy/once"))


def test_it_is_run(root, tmp_path):
    result = narrowbench("run", "toy", "--set=format=bf16", *ON_CPU, "--out", tmp_path, root=root)
    assert result.returncode == 0, result.stderr
    rows = [(row["impl"], row["status"]) for row in contenders(tmp_path)]
    assert rows == [("toy/default", "ok"), ("toy/once", "ok")]


@pytest.fixture
def advise(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    traffic = ["--users=4", "--prompt-tokens=100", "--output-tokens=32"]
    return ["advise", tmp_path, "toy", "--m=8", *traffic, *ON_CPU, "--out", tmp_path / "out"]


def test_it_is_advised_on_its_own_server_and_then_with_tiles(root, advise, tmp_path, monkeypatch):
    case = {"n": 128, "k": 256, "experts": 4, "top_k": 2, "format": "bf16"}
    files = {"configs/E=4.json": '{"step_s": 0.0025}'}
    tiles = tuned(tmp_path / "my tiles", files, case, env="toy-1.0", gpu=None, variable="TOY_TILES")
    monkeypatch.setenv("TOY_TILES", str(tiles))  # As `tune` suggests. No server may inherit it.
    monkeypatch.setenv("TOY_LOG", str(log := tmp_path / "log"))
    result = narrowbench(*advise, "--rounds=2", "--max-rounds=2", "--jobs=4", root=root)
    assert result.returncode == 0, result.stderr
    assert log.read_text().split()[::3] == ["import"] * 4 + ["load"] * 2
    assert f"toy serve {tmp_path} --experts once" in result.stdout
    (engine,) = json.loads((tmp_path / "out/advice.json").read_text())["engines"]
    default, advised = (launch["served"][0] for launch in engine["launches"])
    # A request takes 20 ms for its first token, and 10 or 5 for each of the other 31.
    assert default["tokens_per_second"] == pytest.approx(4 * 32 / 0.33, rel=0.15)
    assert (default["token_ms"], advised["token_ms"]) == pytest.approx((10, 5), rel=0.15)
    assert advised["first_token_ms"] >= 20
    # The second was held for the default's two windows of 3 s, which is no part of its start.
    first, second = (launch["server"]["start_s"] for launch in engine["launches"])
    assert second < first + 6
    rows = [row for row in contenders(tmp_path / "out") if row["case"].get("q") == 2048]
    assert ["the prompt is too long" in row["reason"] for row in rows] == [True, True]

    more = "--rounds=2", "--max-rounds=2", "--resume", "--tiles", tiles
    result = narrowbench(*advise, *more, root=root)
    assert result.returncode == 0, result.stderr
    assert f"TOY_TILES='{tiles}' toy serve {tmp_path} --experts once\n" in result.stdout
    (engine,) = json.loads((tmp_path / "out/advice.json").read_text())["engines"]
    assert engine["launches"][0]["served"][0] == default
    assert engine["launches"][1]["served"][0]["token_ms"] == pytest.approx(2.5, rel=0.15)
    assert not [
        x for x in (tmp_path / "out").iterdir() if x.is_file() and b"my tiles" in x.read_bytes()
    ]


def test_a_server_that_stalls_evenly_to_compile_gets_its_later_rate(root, advise, monkeypatch):
    monkeypatch.setenv("TOY_TROUBLE", "compiles")
    result = narrowbench(*advise, "--rounds=2", "--max-rounds=2", root=root)
    assert result.returncode == 0, result.stderr
    (engine,) = json.loads((advise[-1] / "advice.json").read_text())["engines"]
    (default,) = engine["launches"][0]["served"]
    assert default["tokens_per_second"] == pytest.approx(4 * 32 / 0.33, rel=0.15)
    assert (default["token_ms"], default["is_steady"]) == (pytest.approx(10, rel=0.15), True)


def test_a_server_that_cannot_start_is_named_with_its_first_cause(root, advise, monkeypatch):
    monkeypatch.setenv("TOY_TROUBLE", "too large")
    result = narrowbench(*advise, "--rounds=2", "--max-rounds=2", "--verify", root=root)
    assert result.returncode == 1
    assert "the server stopped: MemoryError: the weights do not fit" in result.stdout


def test_no_server_outlives_a_command_that_is_killed(root, advise, tmp_path, monkeypatch):
    def wait_until(condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def is_running(pid):
        return subprocess.run(["ps", "-o", "stat=", pid], capture_output=True).stdout[:1] in (
            b"R",
            b"S",
            b"D",
        )

    monkeypatch.setenv("TOY_LOG", str(log := tmp_path / "log"))
    arguments = [*advise, "--rounds=2", "--max-rounds=2", "--jobs=2"]
    with subprocess.Popen([sys.executable, root / "narrowbench", *arguments]) as command:
        try:
            wait_until(lambda: log.exists() and "load" in log.read_text())
            pids = set(filter(str.isdigit, log.read_text().split()))
            assert list(map(is_running, pids)) == [True] * 4  # One server runs, and one is held.
        finally:
            command.kill()
    wait_until(lambda: not any(map(is_running, pids)))
