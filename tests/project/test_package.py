"""The wheel, and the names that other programs rely on."""

import os
import re
import subprocess
import sys
import zipfile

import pytest
from uv import find_uv_bin

from narrowbench.matrix.catalog.vendors import load_matrix
from narrowbench.reports.results.schema import schema_text
from tests.support import ON_CPU, ROOT, contenders, copy_checkout, narrowbench, records
from tests.support.engines import BASE


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def wheel_in(folder):
    run(find_uv_bin(), "build", "--out-dir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "narrowbench/recipes/Dockerfile" in names
    assert not any(
        name.startswith(("docker/", "narrowbench/reports/published", "tests/")) for name in names
    )
    return wheel, None


def git_url_in(folder):
    copy_checkout(folder)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        (folder / name).write_bytes((ROOT / name).read_bytes())
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *command)
    return f"git+{folder.as_uri()}", run(*git, "rev-parse", "HEAD").strip()


@pytest.fixture(scope="module", params=[wheel_in, git_url_in])
def installed(request, tmp_path_factory):
    """The folder of its programs, and the commit that it should name."""
    source, commit = request.param(tmp_path_factory.mktemp("source"))
    uv, venv = find_uv_bin(), tmp_path_factory.mktemp("venv")
    run(uv, "venv", "--python", sys.executable, venv)
    run(uv, "pip", "install", "--python", venv / "bin/python", source)
    return venv / "bin", commit


@pytest.mark.slow
def test_an_install_runs_outside_the_checkout_without_torch(installed, tmp_path):
    programs, commit = installed
    options = ["--suite=fp8-gemm", "--suite=fp8-quant", "--kernel", ROOT / "examples/my_kernel.py"]
    run(programs / "narrowbench", "run", "torch", *ON_CPU, *options, "--out=out", cwd=tmp_path)

    statuses = [row["status"] for row in contenders(tmp_path / "out")]
    assert statuses == ["unsupported", "ok"] * 3 + ["ok", "unsupported", "ok"]
    assert "mine/eager" in (tmp_path / "out/report.md").read_text()
    assert records(tmp_path / "out", "run")[0]["narrowbench_commit"] == commit
    probe = "import narrowbench\ntry: narrowbench.quantize\nexcept ImportError as e: print(e)"
    assert "needs PyTorch" in run(programs / "python", "-c", probe, cwd=tmp_path)


def test_an_install_locks_a_users_pin_and_builds_its_image(installed, base_archive, tmp_path):
    command, name = installed[0] / "narrowbench", f"six-{os.urandom(4).hex()}"
    vendor = f'[vendors.{name}]\ndefault = "1"\nlibraries = []\nimplementations = []\n'
    (tmp_path / "mine.toml").write_text(f'{vendor}versions.1.requires = ["six==1.16.0"]')
    variables = os.environ | {"NARROWBENCH_BASE_IMAGE": BASE, "NARROWBENCH_MATRIX": "mine.toml"}
    run(command, "lock", cwd=tmp_path, env=variables)
    tag, _ = run(command, "build", name, cwd=tmp_path, env=variables).split()
    try:
        probe = ["python", "-c", "import six; print(six.__version__)"]
        assert run("docker", "run", "--rm", "--network=none", tag, *probe) == "1.16.0\n"
    finally:
        run("docker", "rmi", tag)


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
