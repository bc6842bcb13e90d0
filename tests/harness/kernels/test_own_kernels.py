"""Our own Triton kernels: on a GPU if there is one, else in the interpreter and the compiler."""

import os
import re
import subprocess
import sys

import pytest
import torch

import narrowbench as api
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
    edit(root / "matrix/commands/contract.py", '("9.0", "10.0", "12.0")', f'("{capability}",)')
    edit(
        root / "matrix/execution/rehearsals.py",
        '"6x384x256", "128x384x512", "144x160", ',
        '"6x384x256", ',
    )
    matrix = root / "matrix/matrix.toml"
    matrix.write_text(
        re.sub(r'\["torch/cublas", .*\]', '["narrowbench/triton"]', matrix.read_text())
    )
    result = narrowbench("contract", "torch", "--python", sys.executable, root=root)

    assert result.returncode == 0, result.stdout
    own = [line for line in result.stdout.splitlines() if "narrowbench/triton" in line]
    assert len(own) == 5
    assert all(" ok " in line and "(Triton, compiled)" in line for line in own)


def test_a_tensor_on_the_cpu_is_refused():
    with pytest.raises(ValueError, match="needs tensors on an NVIDIA GPU, not on cpu"):
        api.cast_mx(torch.ones(32, 32, dtype=torch.bfloat16), "mxfp8")
