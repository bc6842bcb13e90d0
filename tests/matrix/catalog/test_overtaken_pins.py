"""A user's matrix file that defines a version which has since become built in."""

import shutil

import pytest

from narrowbench.matrix import cli
from narrowbench.matrix.catalog.environments import user_matrix
from narrowbench.matrix.catalog.environments.locks import read_lock
from tests.support import ON_STUB, ROOT, edit, records

NAME = "torchao-0.15.0"
OURS = ROOT / "docker" / NAME


@pytest.fixture
def file(tmp_path):
    pin = 'vendors.torchao.versions."0.15.0".requires = ["torchao==0.15.0", "torch==2.11.0"]'
    (tmp_path / "m.toml").write_text(pin)
    return tmp_path / "m.toml"


def test_it_goes_on_with_its_own_lock_and_a_warning(file, tmp_path, capsys):
    shutil.copytree(OURS, theirs := tmp_path / "m.locks" / NAME)
    edit(theirs / "requirements.txt", "\nnumpy==", "\nnumpy==1!")
    run = ["run", NAME, f"--matrix={file}", "--suite=nvfp4-quant", *ON_STUB]
    assert cli.main([*run, f"--out={tmp_path}/out"]) == 0
    assert capsys.readouterr().err.count(f"{NAME} is now built in, but m.toml defines it") == 1
    assert "numpy==1!" in (tmp_path / f"out/locks/{NAME}.txt").read_text()
    assert records(tmp_path / "out", "measurement", env=NAME, status="ok")


def test_other_requirements_stay_the_users_even_with_no_lock(file, tmp_path):
    edit(file, "torch==2.11.0", "torch==2.9.1")
    (env,) = user_matrix.open_matrix(file).select([NAME])
    assert (env.folder, env.requires[1]) == (tmp_path / "m.locks" / NAME, "torch==2.9.1")


def test_the_same_pin_with_no_lock_uses_the_built_in_one(file, tmp_path, capsys):
    (env,) = user_matrix.open_matrix(file).select([NAME])
    assert env.folder == OURS
    assert "the built-in lock is used" in capsys.readouterr().err
    assert cli.main(["lock", f"--matrix={file}"]) == 0
    assert capsys.readouterr().out.split() == [NAME, read_lock(env).digest]
    assert not (tmp_path / "m.locks").exists()
