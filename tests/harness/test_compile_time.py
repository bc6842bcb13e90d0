"""A server's time for compiling, with the real Triton and a real child process."""

import os
import subprocess
import sys

import pytest

from narrowbench.harness.worker.serving.compile_time import compile_s, record_triton

triton = pytest.importorskip("triton")


@pytest.fixture
def heard(tmp_path, monkeypatch):
    """Record into `tmp_path`, and give what an engine's own listener has heard."""
    events = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **event: events.append(event))
    record_triton(tmp_path)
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
