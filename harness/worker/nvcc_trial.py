"""For `doctor`: compile a file with the nvcc that the vendors' JIT compilers would use."""

import shutil
import subprocess
from pathlib import Path

from narrowbench.harness.worker import toolchain

_SOURCE = """
#include <cmath>
__global__ void normalise(float* values) { values[threadIdx.x] *= rsqrtf(values[0]); }
"""


def compile_a_file() -> list[tuple[str | None, str]]:
    """Give its version and its first error, or "" for none. Without an nvcc, give nothing."""
    if shutil.which("nvcc") is None:
        return []
    Path("trial.cu").write_text(_SOURCE, encoding="utf-8")
    command = ["nvcc", "-std=c++17", "-c", "trial.cu"]
    done = subprocess.run(command, capture_output=True, errors="replace", check=False)
    lines = f"{done.stderr}{done.stdout}".strip().splitlines() or [f"status {done.returncode}"]
    first = next((line for line in lines if "error" in line), lines[0])
    return [(toolchain.nvcc_version(), first.strip() if done.returncode else "")]
