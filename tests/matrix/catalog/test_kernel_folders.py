"""`--kernel FOLDER`."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from narrowbench.harness.records.results import METHODS
from narrowbench.matrix import cli
from narrowbench.matrix.base import source
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.user_kernels import folders
from narrowbench.matrix.catalog.user_kernels.discovery import find_kernels, read_kernel_files
from narrowbench.matrix.planning.run_spec import make_run_spec
from narrowbench.matrix.planning.selection import Selection
from tests.support import ON_CPU, ON_STUB, ROOT, STUB, contenders, edit, narrowbench, records

QUANT = ["run", "torch", "--suite=fp8-quant", "--impl=mine/*"]


def marked(name="mine/a"):
    return f'import narrowbench\n@narrowbench.kernel("fp8-quant", "{name}")\ndef f(x): pass\n'


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_only_the_sources_are_taken_and_what_may_be_missed_is_named(tmp_path, monkeypatch, capsys):
    kept = ["csrc/a b.cu", "csrc/é.cuh", "tuned.json", "tiles/a/1.json"]
    private = ["prod.env", "key.pem", "account.json"]
    litter = [".git/HEAD", ".env", "__pycache__/k.pyc", "k.py~", "run.log", "env/pyvenv.cfg"]
    litter += ["results/1/run.jsonl", "results/1/user/k.py", "cache/jit/x.py"]
    named = ["build/k.py", "k.so", "csrc/k.o", "out/CMakeCache.txt", "bad\nname"]
    folder = make(
        tmp_path / "my kernel", dict.fromkeys([*kept, *private, *litter, *named], marked())
    )
    make(folder, {"k.py": marked(), "old.py": "print 'Python 2'", "settings.py": "KEY = 1"})
    make(folder, {"narrowbench.include": "# Tuning\r\n./tuned.json\r\ntiles/\r\nsame.*\r\n"})
    monkeypatch.setenv("NARROWBENCH_CACHE", str(folder / "cache"))
    with (folder / "weights.bin").open("wb") as file:
        file.truncate(1 << 30)
    os.mkfifo(folder / "pipe")
    (tmp_path / "private").write_text("not the kernel's")
    links = {"same.json": "tuned.json", "away": "../private", "csrc/loop": "..", "broken": "absent"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    monkeypatch.chdir(folder)

    files = read_kernel_files([Path(), folder])
    stored = sorted([*kept, "k.py", "narrowbench.include", "same.json"])
    assert sorted(files) == [f"my_kernel/{name}" for name in stored]
    assert all(map(folders.is_stored_member, files))
    assert [kernel.address for kernel in find_kernels(files)] == ["narrowbench_user.my_kernel.k:f"]
    warning = capsys.readouterr().err
    for text in ("weights.bin (over 4 MiB)", "k.so (build output)", "away (a link that leads out)"):
        assert text in warning
    assert ".git" not in warning
    assert f"Stored with the results, from .: {', '.join(stored)}." in warning
    assert "not stored from .: account.json, key.pem, old.py, prod.env, settings.py." in warning


@pytest.mark.parametrize(
    ("line", "needed"),
    [
        ("import one", ["one.py", "two.py"]),
        ("from .. import two", ["two.py"]),
        ("from . import near", ["ops/near.py"]),
        ("from mine.pkg.deep import x", ["pkg/__init__.py", "pkg/deep.py"]),
        ("def g():\n    from pkg import deep", ["pkg/__init__.py", "pkg/deep.py"]),
        ("import importlib; importlib.import_module('two')", ["two.py"]),
        ("import torch", []),
    ],
)
def test_a_python_file_is_stored_only_if_a_kernel_imports_it(tmp_path, line, needed):
    files = dict.fromkeys(["two.py", "ops/near.py", "pkg/__init__.py", "pkg/deep.py"], "")
    files |= {"one.py": "import two", "ops/k.py": f"{marked()}{line}\n"}
    stored = read_kernel_files([make(tmp_path / "mine", files)])
    assert sorted(stored) == sorted(f"mine/{name}" for name in ["ops/k.py", *needed])


def test_folders_and_files_of_one_name_are_kept_apart(tmp_path):
    make(tmp_path, {"a/k/x.py": marked("a/a"), "b/k/x.py": marked("a/b"), "k.py": marked("a/c")})
    files = read_kernel_files([tmp_path / name for name in ("a/k", "b/k", "k.py")])
    assert list(files) == ["k/x.py", "k_2/x.py", "k_3.py"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/k.cu": ""}, "a has no top-level function marked"),
        ({"a/sub/k.py": f"{marked()}def ("}, "a/sub/k.py, line 4"),
        ({"a/v1.2/k.py": marked()}, "take the dots and colons out"),
        ({"a/k.py": marked(), "b/k.py": f"{marked()}#"}, "a and b both have a kernel named mine/a"),
        ({"a/k.py": marked(), "a/narrowbench.include": "x.json"}, "lists 'x.json', which is no"),
        ({f"a/{index}.py": marked() for index in range(4)}, "holds more than 3 files"),
    ],
)
def test_a_mistake_in_a_folder_is_named(tmp_path, monkeypatch, files, message):
    monkeypatch.setattr(folders, "MOST_FILES", 3)
    with pytest.raises(UsageError, match=message):
        find_kernels(read_kernel_files(sorted(make(tmp_path, files).iterdir())))


@pytest.mark.parametrize("name", ["a/../b.py", "../a/b.py", "/a/b.py", "a//b", "a/.git/x", "a/b\0"])
def test_stored_results_cannot_name_a_file_elsewhere(name):
    assert not folders.is_stored_member(name)


def test_an_order_carries_the_whole_folder_to_another_machine(tmp_path):
    """Slurm sends a job the pickled order, and a container sees only the stage."""
    folder = ROOT / "examples/cuda_kernel"
    selection = Selection(suites=["fp8-quant"], kernels=[folder])
    order = make_run_spec(["vllm"], selection, METHODS["cuda"], 1, lift_gates=False)
    pickle.loads(pickle.dumps(order)).stage(tmp_path, [])
    staged = {x.name: x.read_bytes() for x in (tmp_path / "narrowbench_user/cuda_kernel").iterdir()}
    assert staged == {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_a_folder_is_stored_resumed_and_reproduced(tmp_path, monkeypatch, capsys):
    files = {"ops/k.py": marked("mine/one_nan"), "csrc/k.cu": "// one"}
    monkeypatch.chdir(make(tmp_path / "mine", files))
    run = [*QUANT, "--kernel=.", "--out=results/a", *ON_STUB]
    assert cli.main(run) == 1
    stored = tmp_path / "mine/results/a"
    assert {name: (stored / "user/mine" / name).read_text() for name in files} == files
    assert cli.main([*run, "--resume"]) == 1  # The results within the folder are no change to it.
    assert "Resuming" in capsys.readouterr().err
    edit(tmp_path / "mine/csrc/k.cu", "one", "two")
    assert cli.main([*run, "--resume"]) == 2
    assert "your own files differ (mine/csrc/k.cu)" in capsys.readouterr().err

    repeat = ["reproduce", str(stored), f"--python={STUB}", "--rounds=1", f"--out={tmp_path}/b"]
    assert cli.main(repeat) == 2
    assert f"read {stored}/user/mine, then add --trust" in capsys.readouterr().err
    cli.main([*repeat, "--trust"])
    assert (tmp_path / "b/user/mine/csrc/k.cu").read_text() == "// one"
    assert (
        records(tmp_path / "b", "run")[0]["user_files"] == records(stored, "run")[0]["user_files"]
    )
    edit(stored / "user/mine/csrc/k.cu", "one", "two")
    assert cli.main([*repeat, "--trust"]) == 2
    assert "k.cu is not the file that the run used" in capsys.readouterr().err


def test_modules_import_each_other_by_any_name_and_displace_nothing_of_ours(tmp_path):
    main = """
import fractions, one, pkg.deep, mine.one as absolute, tabulate, yaml
from . import one as relative
from .pkg import deep
assert one is relative is absolute and pkg.deep is deep and one.two.one is one
assert hasattr(fractions, "Fraction") and hasattr(yaml, "load") and tabulate.IS_MINE
"""
    files = {"__init__.py": "", "main.py": main, "one.py": "import two", "two.py": "import one"}
    files |= {"pkg/deep.py": "", "fractions.py": "", "yaml/x.py": "", "tabulate.py": "IS_MINE = 1"}
    source.stage_kernels(tmp_path, {f"mine/{name}": text.encode() for name, text in files.items()})
    # By its path, since its package would import torch.
    program = (
        f"import runpy; own = runpy.run_path('{ROOT}/harness/adapters/user/imports.py')\n"
        "own['import_module']('narrowbench_user.mine.main')"
    )
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=variables, check=True)


@pytest.mark.slow
def test_two_folders_each_get_their_own_helper_in_a_process_that_started_ahead(tmp_path):
    example = (ROOT / "examples/my_kernel.py").read_text().replace("/ 448", "/ helper.TOP")
    for name, top in (("right", 448), ("wrong", 440)):
        text = f"import helper\n{example.replace('eager', name)}"
        make(tmp_path / name, {"ops/k.py": text, "helper.py": f"TOP = {top}", "triton.py": "1 / 0"})
    options = ["--kernel=right", "--kernel=wrong", "--jobs=3", "-v", "--out=out"]
    done = narrowbench(*QUANT, *options, *ON_CPU, cwd=tmp_path)

    right, wrong = contenders(tmp_path / "out")
    assert (right["status"], right["library"]) == ("ok", "user/right/ops/k.py")
    assert wrong["status"] == "wrong"
    assert " --kernel user/wrong " in wrong["reason"]
    assert "starting 3 workers side by side" in done.stderr
    assert len(records(tmp_path / "out", "process")) == 3
