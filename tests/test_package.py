"""The wheel, and the names that other programs rely on."""

import re
import subprocess
import sys
import zipfile

from uv import find_uv_bin

from matrix.config import load_matrix
from reports.schema import schema_text
from tests.support import ON_CPU, ROOT, contenders, narrowbench


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def test_the_wheel_runs_outside_the_checkout_without_torch(tmp_path):
    uv, venv = find_uv_bin(), tmp_path / "venv"
    run(uv, "build", "--out-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "matrix/recipes/Dockerfile" in names
    assert not any(name.startswith(("docker/", "reports/published", "tests/")) for name in names)

    run(uv, "venv", "--python", sys.executable, venv)
    run(uv, "pip", "install", "--python", venv / "bin/python", wheel)
    run(
        venv / "bin/narrowbench",
        "run",
        "torch",
        *ON_CPU,
        "--suite",
        "fp8-gemm",
        "--out",
        "out",
        cwd=tmp_path,
    )
    assert [row["status"] for row in contenders(tmp_path / "out")] == ["unsupported", "ok"] * 3

    probe = "import narrowbench\ntry: narrowbench.quantize\nexcept ImportError as e: print(e)"
    assert "needs PyTorch" in run(venv / "bin/python", "-c", probe, cwd=tmp_path)


def test_list_names_every_kernel_and_labels_unproven_hardware():
    lines = narrowbench("list").stdout.splitlines()
    for op, table in load_matrix().implementations.items():
        for impl in table.keys() - {"torch/bf16", "torch/fp8", "torch/copy"}:
            own = [line for line in lines if line.split()[:2] == [impl, op]]
            assert own, (impl, op)
            is_for_hopper = op == "fp8-gemm" and impl in ("flashinfer/blockscale", "torch/cublas")
            assert is_for_hopper or all(
                re.search("not yet run on hardware|absent: ", x) for x in own
            ), own


def test_the_published_schema_is_current():
    assert (ROOT / "reports/results.schema.json").read_text() == schema_text()
