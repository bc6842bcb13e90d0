"""An engine with one flag is added by one package and one data file, with no other change."""

import json
import shutil
import sys
from pathlib import Path

import pytest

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


def test_it_is_advised(root, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    options = ["--m=8", *ON_CPU, "--out", tmp_path / "out"]
    result = narrowbench("advise", tmp_path, "toy", *options, root=root)
    assert result.returncode == 0, result.stderr
    assert f"toy serve {tmp_path} --experts once" in result.stdout
