"""A server's time for compiling, with the real compilers and a real child process."""

import os
import subprocess
import sys

import pytest
from uv import find_uv_bin

from narrowbench.harness.worker.serving.compile_time import compile_s, record_compilers
from narrowbench.matrix.catalog.environments.locks import read_lock
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from tests.support import ROOT

triton = pytest.importorskip("triton")

CUTE = """
import os, time
from pathlib import Path
from cutlass import cute
from narrowbench.harness.worker.serving.compile_time import compile_s, record_compilers

@cute.kernel
def kernel():
    pass

@cute.jit
def launch():
    kernel().launch(grid=(1, 1, 1), block=(1, 1, 1))

record_compilers(Path.cwd())
before, start = compile_s(Path.cwd(), os.getpid()), time.perf_counter()
assert callable(cute.compile[cute.GPUArch("sm_90a")](launch))
print(time.perf_counter() - start, compile_s(Path.cwd(), os.getpid()) - before)
"""


@pytest.fixture
def heard(tmp_path, monkeypatch):
    """Record into `tmp_path`, and give what an engine's own listener has heard."""
    events = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **event: events.append(event))
    record_compilers(tmp_path)
    return events


def test_a_childs_time_counts_and_the_processs_own_does_not(tmp_path, heard):
    before = compile_s(tmp_path, os.getpid())
    sum(range(5_000_000))
    assert compile_s(tmp_path, os.getpid()) == before
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.2: pass"])
    assert 0.18 <= compile_s(tmp_path, os.getpid()) - before < 1  # It is counted in ticks.


@pytest.mark.slow
def test_a_kernel_from_tritons_cache_counts_although_no_compiler_runs(tmp_path, heard, monkeypatch):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    (file := tmp_path / "empty.ttir").write_text("module { tt.func public @empty() { tt.return } }")
    triton.compile(str(file), GPUTarget("cuda", 90, 32))
    before = compile_s(tmp_path, os.getpid())
    triton.compile(str(file), GPUTarget("cuda", 90, 32))
    assert [event["cache_hit"] for event in heard] == [False, True]
    assert compile_s(tmp_path, os.getpid()) - before == pytest.approx(heard[1]["times"].total / 1e6)


@pytest.mark.slow
def test_a_kernel_of_the_pinned_cute_dsl_counts(tmp_path):
    (env,) = load_matrix().select(["vllm"])
    needed = "nvidia-cutlass-dsl", "cuda-bindings", "cuda-pathfinder"
    pins = [x for x in read_lock(env).entries if x.startswith(needed) and "-cu12" not in x]
    (tmp_path / "pins.txt").write_text("\n".join(pins))
    install = ["pip", "install", "--no-deps", "--python", sys.executable, "-r", "pins.txt"]
    subprocess.run([find_uv_bin(), *install, "--target", "site"], cwd=tmp_path, check=True)
    (tmp_path / "main.py").write_text(f"import site\nsite.addsitedir('site')\n{CUTE}")
    variables = os.environ | {"PYTHONPATH": str(ROOT), "CUTE_DSL_ARCH": "sm_90a"}
    found = subprocess.check_output([sys.executable, "main.py"], cwd=tmp_path, env=variables)
    took_s, recorded_s = map(float, found.split())
    assert recorded_s == pytest.approx(took_s, rel=0.1)
