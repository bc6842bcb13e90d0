"""The kernel examples, as far as they go without a GPU, and wholly with one."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from examples.cuda_kernel import nvcc
from narrowbench.harness.worker import toolchain
from narrowbench.matrix import cli
from tests.support import ON_CPU, ROOT, contenders, edit, script

EXPERT_LAYER = ROOT / "examples/expert_layer.py"
RUN = ["run", "torch", "--suite=fp8-quant", f"--kernel={ROOT}/examples/triton_kernel"]


@pytest.mark.slow
def test_the_expert_layer_passes_the_check_and_refuses_no_probe(tmp_path, capsys):
    run = ["run", "torch", "--suite=moe", f"--kernel={EXPERT_LAYER}", "--impl=mine/*"]
    assert cli.main([*run, *ON_CPU, f"--out={tmp_path}"]) == 0
    (row,) = contenders(tmp_path)
    assert (row["status"], row["notes"], row["unranked"]) == ("ok", [], None)
    assert f"narrowbench report {tmp_path} --impl 'mine/*'\n" in capsys.readouterr().err


def test_the_manual_shows_the_expert_layer_as_it_is():
    code = EXPERT_LAYER.read_text().partition("import narrowbench\n\n\n")[2]
    assert f"```python\n{code}```" in (ROOT / "docs/kernels.md").read_text()


@pytest.mark.slow
def test_the_triton_example_passes_the_check(tmp_path, monkeypatch):
    where = ["--quick", "--python", sys.executable]
    if not torch.cuda.is_available():
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        where = ON_CPU
    assert cli.main([*RUN, "--impl=mine/*", *where, f"--out={tmp_path}"]) == 0
    assert [row["status"] for row in contenders(tmp_path)] == ["ok"]


@pytest.mark.slow
def test_the_triton_example_compiles_for_hopper(tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from examples.triton_kernel.quantise import cast

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = ["*bf16", "*fp8e4nv", "*fp32", "i32", "i32", "i32", "constexpr", "constexpr"]
    signature = dict(zip(cast.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(cast, signature, {"rows": 16, "block": 128})
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert "cvt.rn.satfinite.e4m3x2.f32" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]


def test_the_cuda_example_is_built_once_for_each_content_wherever_it_lies(tmp_path, monkeypatch):
    """The tests' environment has no nvcc, so this one only counts its calls."""
    body = f'[ "$1" = --version ] && exit; echo >> {tmp_path}/calls; for x; do :; done; touch "$x"'
    script(tmp_path / "nvcc", body)
    with monkeypatch.context() as worker:
        worker.setattr(os, "environ", os.environ.copy())
        toolchain.configure(tmp_path / "cache")
        cache = os.environ["TORCH_EXTENSIONS_DIR"]
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", cache)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    example = ROOT / "examples/cuda_kernel"
    copy = shutil.copytree(example, tmp_path / "copy")

    first = nvcc.build(example, "90a")
    assert first.is_relative_to(tmp_path / "cache")
    assert nvcc.build(copy, "90a") == first
    edit(copy / "warp.cuh", "fmaxf", "fminf")
    assert len({first, nvcc.build(copy, "90a"), nvcc.build(copy, "100a")}) == 3
    assert (tmp_path / "calls").read_text() == "\n" * 3

    script(tmp_path / "nvcc", '[ "$1" = --version ] || { echo "warp.cuh(3): error" >&2; exit 1; }')
    with pytest.raises(RuntimeError, match=r"warp.cuh\(3\): error"):
        nvcc.build(copy, "120a")
    assert len(list(first.parent.iterdir())) == 3


@pytest.mark.slow
def test_the_cuda_example_compiles_and_links_with_a_vendors_nvcc(tmp_path):
    if not (python := os.environ.get("NARROWBENCH_TEST_NVCC_PYTHON")):
        pytest.skip("NARROWBENCH_TEST_NVCC_PYTHON names no interpreter that has nvcc's wheels")
    program = f"""
import ctypes, pathlib
from examples.cuda_kernel import nvcc
from narrowbench.harness.worker import toolchain
toolchain.configure(pathlib.Path({str(tmp_path)!r}))
ctypes.CDLL(nvcc.build(pathlib.Path("examples/cuda_kernel"), "90a")).launch
"""
    subprocess.run([python, "-B", "-c", program], cwd=ROOT, check=True)
    (library,) = tmp_path.glob("extensions/*.so")
    assert b"sm_90a" in library.read_bytes()
