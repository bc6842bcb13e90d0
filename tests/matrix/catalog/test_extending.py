"""A user's own kernel file and matrix file, through the real command."""

import json
import shutil
import subprocess
import sys

import pytest

from narrowbench.harness.records.operations import descriptions
from narrowbench.matrix import cli
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.environments.user_matrix import open_matrix
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.catalog.suites import load_suites
from narrowbench.matrix.catalog.user_kernels.discovery import (
    find_kernels,
    hosting,
    read_kernel_files,
)
from tests.support import ON_CPU, ROOT, contenders, edit, narrowbench, records

EXAMPLE = ROOT / "examples/my_kernel.py"
QUANT = ["run", "torch", "--suite=fp8-quant", *ON_CPU]
HEAD = "import narrowbench\n"


def marked(arguments, body="def f(x): pass"):
    return f"{HEAD}@narrowbench.kernel({arguments})\n{body}\n"


@pytest.mark.slow
def test_every_operation_can_have_a_users_kernel(tmp_path):
    files = [
        ROOT / f"tests/user_files/{name}.py" for name in ("every_operation", "serving_operations")
    ]
    files.append(ROOT / "examples/attention_kernel.py")
    kernels = [f"--kernel={file}" for file in (*files, EXAMPLE)]
    suites = [f"--suite={name}" for name in load_suites()]
    narrowbench("run", "torch", *kernels, *suites, "--impl=mine/*", *ON_CPU, "--out", tmp_path)

    rows = contenders(tmp_path)
    assert {(row["status"], row["reason"]) for row in rows} == {("ok", None)}
    ops = {op for suite in load_suites().values() for op in suite.ops}
    assert (
        {row["op"] for row in rows}
        == {op for op, item in descriptions().items() if item.arguments}
        == ops
    )
    assert {row["library"] for row in rows} == {f"user/{x.name}" for x in (*files, EXAMPLE)}


@pytest.mark.slow
def test_a_faulty_file_costs_only_its_own_cells(tmp_path):
    example = EXAMPLE.read_text()
    files = {
        "wrong": example.replace("/ 448", "/ 440"),
        "cached": example.replace("return run", "result = run()\n    return lambda: result"),
        "eager": example.replace("return run", "return run()"),
        "asks": example.replace("x: Tensor", "x: Tensor, y: Tensor"),
        "imports": example.replace("import torch\n", "import absent_library\n"),
        "exits": f"{example}\nraise SystemExit(3)",
        "picky": example.replace('{"k": 128}', '{"m": 64}'),
        "gated": example.replace('multiples={"k": 128}', "min_capability=(10, 0)"),
    }
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text.replace("mine/eager", f"mine/{name}"))
    options = [f"--kernel={tmp_path}/{name}.py" for name in files]
    assert narrowbench(*QUANT, *options, "--out", tmp_path / "out").returncode == 1

    rows = {row["impl"]: row for row in contenders(tmp_path / "out")}
    assert rows["torch/compiled"]["status"] == "ok"
    for name, status, reason in [
        ("wrong", "wrong", "scale"),
        ("cached", "wrong", ""),
        ("eager", "error", "must return the call to time, not tuple"),
        ("asks", "error", "there is no argument 'y'; there are x"),
        ("imports", "error", "No module named 'absent_library'"),
        ("exits", "error", "SystemExit: 3"),
        ("picky", "unsupported", "needs M to be a multiple of 64"),
        ("gated", "unsupported", "needs compute capability 10.0"),
    ]:
        row = rows[f"mine/{name}"]
        assert (row["status"], reason in row["reason"], row["samples_us"]) == (status, True, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def f(:", "line 1: invalid syntax"),
        ("\0", "null bytes"),
        (HEAD, "has no top-level function marked"),
        (marked('"fp8-qant", "a/b"'), "line 3: unknown operation 'fp8-qant'; choose from"),
        (marked('"fp8-quant", NAME'), "needs name as a string literal"),
        (marked('"fp8-quant", "=1|<b>"'), "name the kernel as library/kernel"),
        (marked('"fp8-quant", "vllm/cuda"'), "vllm/cuda is built in"),
        (marked('"fp8-quant", "a/b", env="vllm"'), "needs the environment vllm"),
        (marked('"fp8-gemm", "a/b"'), "leave no case for a/b (fp8-gemm)"),
        (marked('"fp8-quant", "a/b"') + marked('"fp8-quant", "a/c"'), "hides the earlier kernel"),
        (marked('"fp8-quant", "a/b"') + marked('"fp8-quant", "a/b"', "def g(x): 1"), "two kernels"),
    ],
)
def test_a_mistake_in_a_kernel_file_is_named_before_anything_runs(tmp_path, capsys, text, message):
    (tmp_path / "k.py").write_text(text)
    assert cli.main([*QUANT, f"--kernel={tmp_path}/k.py", f"--out={tmp_path}/out"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_files_work_however_they_were_saved_and_named(tmp_path):
    forms = {"torch.py": "utf-8-sig", "2nd try (größer).py": "utf-16", "old/torch.py": "utf-8"}
    (tmp_path / "old").mkdir()
    for index, (name, encoding) in enumerate(forms.items()):
        text = f"{EXAMPLE.read_text().replace('eager', str(index))}# Größe"
        (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    options = [f"--kernel={name}" for name in [*forms, "torch.py"]]
    narrowbench(*QUANT, *options, "--impl=mine/*", "--out=out", cwd=tmp_path)
    assert [(row["library"], row["status"]) for row in contenders(tmp_path / "out")] == [
        (f"user/{name}.py", "ok") for name in ("torch", "2nd_try_gr_er", "torch_3")
    ]


@pytest.mark.parametrize(
    ("env", "names", "hosts"),
    [
        (None, ["vllm", "torch"], ["torch-2.16.0"]),
        (None, ["vllm", "sglang"], ["vllm-0.36.0"]),
        ("vllm", ["torch", "vllm", "vllm-0.26.0"], ["vllm-0.36.0", "vllm-0.26.0"]),
    ],
)
def test_a_kernel_runs_where_it_asks_to(tmp_path, env, names, hosts):
    (tmp_path / "k.py").write_text(marked(f'"fp8-quant", "a/b", env={env!r}'))
    envs = hosting(
        load_matrix().select(names), find_kernels(read_kernel_files([tmp_path / "k.py"]))
    )
    assert [env.name for env in envs if "a/b" in env.implementations] == hosts


@pytest.mark.slow
def test_stored_code_runs_only_when_told_to_and_only_as_it_was_stored(tmp_path):
    mark, kernel, first = tmp_path / "ran", tmp_path / "mine.py", tmp_path / "first"
    kernel.write_text(f"{EXAMPLE.read_text()}\nopen({str(mark)!r}, 'w')\n")
    narrowbench(*QUANT, "--kernel", kernel, "--impl=mine/*", "--out", first)
    assert (first / "user/mine.py").read_bytes() == kernel.read_bytes()
    for file in (mark, kernel):
        file.unlink()
    repeat = ["reproduce", first, "--python", sys.executable, "--rounds=1", "--out", tmp_path / "b"]

    refused, dry = narrowbench(*repeat), narrowbench(*repeat, "--dry-run", "--trust")
    assert (refused.returncode, dry.returncode, mark.exists()) == (2, 0, False)
    assert "user/mine.py, then add --trust" in refused.stderr
    assert "user/mine.py is stored code" in dry.stderr

    narrowbench(*repeat, "--trust")
    assert [row["status"] for row in contenders(tmp_path / "b")] == ["ok"]
    assert (tmp_path / "b/user/mine.py").read_bytes() == (first / "user/mine.py").read_bytes()
    edit(first / "user/mine.py", "448", "449")
    assert "its digest differs" in narrowbench(*repeat, "--trust").stderr
    edit(first / "run.jsonl", '"mine.py"', '"../mine.py"')
    assert "is not the name of a stored file" in narrowbench(*repeat, "--trust").stderr


@pytest.mark.slow
def test_the_example_pin_is_locked_beside_its_file_run_and_stored(tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples/my_matrix.toml", tmp_path)
    monkeypatch.chdir(tmp_path)
    run = [
        "run",
        "torchao-0.17.0",
        "--matrix=my_matrix.toml",
        "--suite=nvfp4-quant",
        "--device=cpu",
    ]
    assert "lock torchao-0.17.0 --matrix " in narrowbench(*run).stderr
    assert narrowbench("lock", "--matrix=my_matrix.toml").stdout.split()[::2] == ["torchao-0.17.0"]
    result = narrowbench(*run, "--out=out")

    assert result.returncode == 0, result.stderr
    assert contenders(tmp_path / "out")[0]["library"] == "torchao 0.17.0"
    lock = (tmp_path / "my_matrix.locks/torchao-0.17.0/requirements.txt").read_text()
    assert (tmp_path / "out/locks/torchao-0.17.0.txt").read_text() == lock
    assert records(tmp_path / "out", "run")[0]["user_files"].keys() == {"matrix.toml"}
    assert "torchao-0.17.0 installs " in narrowbench("reproduce", "out", "--dry-run").stderr

    monkeypatch.setenv("NARROWBENCH_MATRIX", "my_matrix.toml")
    monkeypatch.setenv("PWD", str(tmp_path))
    nox = [sys.executable, "-m", "nox", "-f", ROOT / "noxfile.py", "--list", "--json"]
    sessions = json.loads(subprocess.check_output([*nox, "--script-mode=none", "-k", "bench"]))
    assert "bench-torchao-0.17.0" in [session["name"] for session in sessions]


def test_a_users_matrix_can_move_a_default(tmp_path):
    text = '[vendors.vllm]\ndefault = "9"\n'
    text += '[vendors.vllm.versions.9]\nrequires = ["vllm==9"]\n'
    (tmp_path / "m.toml").write_text(text, encoding="utf-16", newline="\r\n")
    new, old = open_matrix(tmp_path / "m.toml").select(["vllm", "vllm-0.26.0"])
    assert (new.folder, old.folder) == (tmp_path / "m.locks/vllm-9", ROOT / "docker/vllm-0.26.0")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('vendors.torch.versions."2.11.0".toolchain = "cuda-13.0"', "requires: Field required"),
        ('vendors.vllm.versions.1 = {requires = [], toolchain = "x"}', "unknown toolchain 'x'"),
        ('vendors.vllm.default = "0.99"', "the default of vllm, 0.99"),
        ('vendors.vllm.implementations = ["vllm/cutlas"]', "unknown implementations"),
        ("vendors.torch.librarys = []", r"vendors\.torch\.librarys"),
        ('vendors.torch.source_build = {packages = [], variables.A = "a; b"}', "source_build"),
        ('vendors.vllm.versions.0.34.0.requires = ["vllm==0.34.0"]', "a version needs quotes"),
        ('vendors.vllm.versions."../x".requires = []', "should match pattern"),
        ('vendors.vllm.versions.1.requires = ["vllm @ https://a/b.whl"]', "with no URL or option"),
        ('vendors.vllm.versions.1.requires = ["--index-url x"]', "with no URL or option"),
        ('implementations.copy."a/b".adapter = "os:getcwd"', "only vendors and toolchains"),
        ("vendors = 1", "vendors: Input should be a valid dictionary"),
        ("[vendors", "line 1|end of document"),
    ],
)
def test_a_mistake_in_a_users_matrix_is_named(tmp_path, text, message):
    (tmp_path / "m.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        open_matrix(tmp_path / "m.toml")


def test_the_manual_shows_the_example_as_it_is():
    code = EXAMPLE.read_text().partition("\n\n")[2]
    assert code in (ROOT / "docs/kernels.md").read_text()
