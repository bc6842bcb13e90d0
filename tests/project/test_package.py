"""The wheel, and the names that other programs rely on."""

import ast
import csv
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tarfile

import pytest
from uv import find_uv_bin

from narrowbench import __version__
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.catalog.suites import load_suites
from narrowbench.reports.results.schema import schema_text
from tests.support import ON_CPU, ROOT, contenders, copy_checkout, narrowbench, records
from tests.support.engines import BASE

ONLY_FOR_HOPPER = {
    ("attention", "sglang/fa3"),
    ("attention", "sglang/flashmla"),
    ("attention", "vllm/flash-attn-mla"),
    ("attention", "vllm/flashmla"),
    ("fp8-gemm", "flashinfer/blockscale"),
    ("fp8-gemm", "torch/cublas"),
    ("grouped-gemm", "torch/cutlass"),
    ("int4-gemm", "vllm/machete"),
}
LEFT_OUT = r"/(published|__pycache__|tests)/"
USERS_PROGRAM = """
import harness, matrix, narrowbench, reports
assert harness.IS_THE_USERS and matrix.IS_THE_USERS and reports.IS_THE_USERS
print(narrowbench.__version__, "mine/eager" in set(narrowbench.load_frame("out")["impl"]))
"""


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def checkout_in(folder):
    """With what a working checkout also holds, and a package must leave out."""
    copy_checkout(folder)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in ("reports/published/gpu/report.md", "matrix/__pycache__/a.pyc", "tests/test_a.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def wheel_in(folder):
    run(find_uv_bin(), "build", "--wheel", checkout_in(folder))
    (wheel,) = folder.glob("dist/*.whl")
    return wheel, None


def wheel_from_the_sdist_in(folder):
    run(find_uv_bin(), "build", "--sdist", "--out-dir", folder, checkout_in(folder / "checkout"))
    shutil.rmtree(folder / "checkout")
    (sdist,) = folder.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if re.search(LEFT_OUT, name)]
    run(find_uv_bin(), "build", "--wheel", "--out-dir", folder, sdist)
    (wheel,) = folder.glob("*.whl")
    return wheel, None


def git_url_in(folder):
    git = [
        "git",
        "-C",
        checkout_in(folder),
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
    ]
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *command)
    return f"git+{folder.as_uri()}", run(*git, "rev-parse", "HEAD").strip()


@pytest.fixture(scope="module", params=[wheel_in, wheel_from_the_sdist_in, git_url_in])
def installed(request, tmp_path_factory):
    """The folder of its programs, and the commit that it should name."""
    source, commit = request.param(tmp_path_factory.mktemp("source"))
    uv, venv = find_uv_bin(), tmp_path_factory.mktemp("venv")
    run(uv, "venv", "--python", sys.executable, venv)
    run(uv, "pip", "install", "--python", venv / "bin/python", source)
    return venv / "bin", commit


def test_an_install_adds_one_typed_package_with_all_of_the_source(installed):
    (record,) = installed[0].parent.glob("lib/*/site-packages/narrowbench-*.dist-info/RECORD")
    names = {row[0] for row in csv.reader(record.read_text().splitlines())}
    assert {name.split("/")[0] for name in names} == {"narrowbench", record.parent.name, ".."}
    assert {"narrowbench/py.typed", "narrowbench/recipes/Dockerfile"} <= names
    assert not [name for name in names if re.search(LEFT_OUT, name)]
    for part in ("harness", "matrix", "reports"):
        files = (file for file in (ROOT / part).rglob("*") if file.is_file())
        wanted = (f"narrowbench/{file.relative_to(ROOT)}" for file in files)
        assert {name for name in wanted if not re.search(LEFT_OUT, name)} <= names


def test_an_install_runs_without_torch_beside_a_users_modules_of_our_names(installed, tmp_path):
    programs, commit = installed
    for name in ("matrix", "harness", "reports"):
        (tmp_path / f"{name}.py").write_text("IS_THE_USERS = True\n")
    options = ["--suite=fp8-gemm", "--suite=fp8-quant", "--kernel", ROOT / "examples/my_kernel.py"]
    # Unlike the `narrowbench` program, this has the folder on its path.
    command = [programs / "python", "-m", "narrowbench"]
    run(*command, "run", "torch", *ON_CPU, *options, "--out=out", cwd=tmp_path)

    statuses = [row["status"] for row in contenders(tmp_path / "out")]
    assert statuses == ["unsupported", "ok"] * 3 + ["ok", "unsupported", "ok"]
    assert "mine/eager" in (tmp_path / "out/report.md").read_text()
    assert records(tmp_path / "out", "run")[0]["narrowbench_commit"] == commit
    probe = "import narrowbench\ntry: narrowbench.quantize\nexcept ImportError as e: print(e)"
    assert "needs PyTorch" in run(programs / "python", "-c", probe, cwd=tmp_path)

    report = run(programs / "narrowbench", "report", "out", "--format=csv", cwd=tmp_path)
    assert report == (tmp_path / "out/report.csv").read_text()
    assert run(programs / "python", "-c", USERS_PROGRAM, cwd=tmp_path) == f"{__version__} True\n"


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
        run("docker", "rmi", "--no-prune", tag)  # The next form of install reuses its layers.


def test_list_names_every_kernel_and_labels_unproven_hardware():
    lines = narrowbench("list").stdout.splitlines()
    rivalled = {op for suite in load_suites().values() for op in suite.ops}
    for op in rivalled:
        for impl in load_matrix().implementations[op]:
            own = [line for line in lines if line.split()[:2] == [impl, op]]
            assert own, (impl, op)
            is_for_hopper = (op, impl) in ONLY_FOR_HOPPER
            assert is_for_hopper or all(
                re.search("not yet run on hardware|absent: ", x) for x in own
            ), own


def test_the_published_schema_is_current():
    assert (ROOT / "reports/results.schema.json").read_text() == schema_text()


def test_no_package_imports_a_name_that_its_own_module_would_replace():
    """Importing `package.torch` rebinds `torch` in the package's `__init__.py`."""
    clashes = []
    for top in ("harness", "matrix", "reports"):
        for file in (ROOT / top).rglob("__init__.py"):
            own = "narrowbench." + ".".join(file.parent.relative_to(ROOT).parts)
            children = {module.name for module in pkgutil.iter_modules([str(file.parent)])}
            for node in ast.parse(file.read_text()).body:
                names = [node.name] if isinstance(node, ast.FunctionDef) else []
                if isinstance(node, ast.Import | ast.ImportFrom):
                    is_foreign = getattr(node, "module", None) != own
                    names = [(x.asname or x.name).split(".")[0] for x in node.names if is_foreign]
                clashes += [f"{own}.{name}" for name in names if name in children]
    assert clashes == []
