"""Our own Triton kernels: on a GPU if there is one, else in the interpreter and the compiler."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from uv import find_uv_bin

import narrowbench as api
from narrowbench.matrix.catalog.environments.locks import read_lock
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from tests.support import ROOT, copy_checkout, edit, narrowbench


@pytest.mark.slow
def test_the_kernels_match_the_reference():
    """Triton chooses its interpreter when a kernel is defined, so this needs its own process."""
    variables = os.environ | ({} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"})
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-W",
        "ignore",
        "tests/harness/kernels/own_kernel_cases.py",
    ]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("capability", ["8.0", "9.0", "10.0"])
@pytest.mark.slow
@pytest.mark.usefixtures("kept_jit_cache")
def test_the_kernels_compile(tmp_path, capability):
    root = copy_checkout(tmp_path)
    edit(
        root / "matrix/commands/contract/__init__.py",
        '("8.0", "8.6", "8.9", "9.0", "10.0", "12.0")',
        f'("{capability}",)',
    )
    edit(
        root / "matrix/execution/contract_check.py",
        '"6x384x256", "128x384x512", "144x160", ',
        '"6x384x256", ',
    )
    matrix = root / "matrix/vendors/torch.toml"
    matrix.write_text(
        re.sub(r'\["torch/cublas", .*\]', '["narrowbench/triton"]', matrix.read_text())
    )
    result = narrowbench("contract", "torch", "--python", sys.executable, root=root)

    assert result.returncode == 0, result.stdout
    own = [line for line in result.stdout.splitlines() if "narrowbench/triton" in line]
    assert len(own) == 5
    assert all(" ok " in line and "(Triton, compiled)" in line for line in own)


@pytest.mark.slow
def test_the_gemms_operands_stay_in_registers_under_the_default_pins_triton(tmp_path):
    """A release that dealt out threads in another order made the kernel four times as slow."""
    (env,) = load_matrix().select(["torch"])
    (pin,) = (entry for entry in read_lock(env).entries if entry.startswith("triton=="))
    (tmp_path / "pin.txt").write_text(pin)
    install = ["pip", "install", "--no-deps", "--python", sys.executable, "-r", "pin.txt"]
    subprocess.run([find_uv_bin(), *install, "--target", "site"], cwd=tmp_path, check=True)
    variables = {"PYTHONPATH": str(tmp_path / "site"), "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "tests.harness.kernels.compile_gemm"]
    found = json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | variables))

    assert pin.startswith(f"triton=={found['triton']} ")
    assert [(x["mma."] > 0, x[".shared"], x["shfl."]) for x in found["loops"]] == [(True, 0, 0)] * 4


def test_a_tensor_on_the_cpu_is_refused():
    with pytest.raises(ValueError, match="needs tensors on an NVIDIA GPU, not on cpu"):
        api.cast_mx(torch.ones(32, 32, dtype=torch.bfloat16), "mxfp8")
