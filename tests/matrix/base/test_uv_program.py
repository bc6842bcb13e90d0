import os

import pytest

from tests.support import ON_STUB, narrowbench


@pytest.mark.slow
def test_only_what_installs_needs_uv(tmp_path):
    (tmp_path / "uv.py").write_text("raise ModuleNotFoundError('uv')")
    without = os.environ | {"PYTHONPATH": str(tmp_path)}
    cell = ["--suite=fp8-quant", "--impl=torch/compiled", "--out", tmp_path / "out"]
    assert narrowbench("run", "torch", *cell, *ON_STUB, env=without).returncode == 0
    built = narrowbench("build", "torch", "--runner=venv", env=without)
    assert (built.returncode, "uv is missing" in built.stderr) == (1, True)
    assert "Traceback" not in built.stderr
