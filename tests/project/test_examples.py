"""The GitHub workflow and the Nix flake, as far as they go without GitHub or nixpkgs."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml

from narrowbench.matrix.catalog.environments.vendors import load_matrix
from tests.support import ON_CPU, ON_STUB, ROOT, edit, script
from tests.support.engines import require_engine
from tests.support.folder_index import FolderIndex

KERNEL = """
import time, narrowbench

@narrowbench.kernel("fp8-quant", "mine/paced")
def paced(x):
    def run():
        time.sleep(0.01)
        cast = narrowbench.quantize(x, "fp8-block")
        return cast.data, cast.scales.T.contiguous().T
    return run
"""
# It has the few names that the flake uses, and gives back what mkShell is called with.
NIXPKGS = """{
  outputs = { self }: {
    lib.genAttrs = names: f:
      builtins.listToAttrs (map (name: { inherit name; value = f name; }) names);
    lib.makeLibraryPath = builtins.concatStringsSep ":";
    legacyPackages.x86_64-linux = {
      mkShell = shell: shell;
      python312.withPackages = choose: choose { nox = "nox"; };
      stdenv.cc.cc.lib = "/cc"; zlib = "/zlib"; numactl = "/numa"; git = "git"; ninja = "ninja";
    };
  };
}"""


@pytest.mark.slow
def test_the_workflows_steps_run_compare_and_post_a_regression(tmp_path):
    workflow = yaml.safe_load((ROOT / "examples/github-actions.yml").read_text())
    steps = {step.get("name"): step.get("run") for step in workflow["jobs"]["benchmark"]["steps"]}
    # tests/project/test_package.py has the install.
    script(tmp_path / "narrowbench", f'exec {sys.executable} {ROOT}/narrowbench "$@"')
    (tmp_path / "kernel.py").write_text(KERNEL)
    options = ["torch", "--suite=fp8-quant", "--kernel=kernel.py", "--impl=mine/*", "--rounds=3"]

    def job(name):
        variables = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "OPTIONS": " ".join([*options, *ON_CPU]),
            "RUNNER_TEMP": f"{tmp_path}/{name}",
            "GITHUB_STEP_SUMMARY": f"{tmp_path}/{name}.md",
        }
        statuses = [
            subprocess.call(["bash", "-ec", steps[step]], cwd=tmp_path, env=os.environ | variables)
            for step in ("Run", "Compare with the baseline")
        ]
        return statuses, (tmp_path / f"{name}.md").read_text()

    assert job("first") == (
        [0, 0],
        "There is no baseline yet. Commit this run's artifact as baseline/.\n",
    )
    shutil.copytree(tmp_path / "first/results", tmp_path / "baseline")
    edit(tmp_path / "kernel.py", "0.01", "0.1")
    statuses, summary = job("second")
    assert statuses == [0, 1]
    assert "mine/paced" in summary
    assert "slower" in summary
    for name, title in (("first", "Every cell"), ("second", "<h2>Runs</h2>")):
        cwd = tmp_path if name == "second" else tmp_path / name
        variables = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "RUNNER_TEMP": f"{tmp_path}/{name}",
        }
        subprocess.run(
            ["bash", "-ec", steps["Make the site"]], cwd=cwd, env=os.environ | variables, check=True
        )
        assert title in (tmp_path / name / "site/index.html").read_text()


@pytest.mark.slow
def test_the_weekly_job_measures_a_new_release_against_the_default(tmp_path, monkeypatch):
    workflow = yaml.safe_load((ROOT / "examples/github-actions.yml").read_text())
    steps = {step.get("name"): step.get("run") for step in workflow["jobs"]["upgrade"]["steps"]}
    script(tmp_path / "narrowbench", f'exec {sys.executable} {ROOT}/narrowbench "$@"')
    index, default = FolderIndex(tmp_path, monkeypatch), load_matrix().vendors["torch"].default
    variables = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "VENDOR": "torch",
        "OPTIONS": " ".join(["--suite=fp8-quant", "--rounds=3", *ON_STUB]),
        "RUNNER_TEMP": str(tmp_path),
        "GITHUB_ENV": f"{tmp_path}/env",
        "GITHUB_STEP_SUMMARY": f"{tmp_path}/summary.md",
    }

    def step(name):
        subprocess.run(["bash", "-ec", steps[name]], cwd=tmp_path, env=variables, check=True)
        return dict(line.split("=") for line in (tmp_path / "env").read_text().split())

    index.add("torch", default)
    assert step("Look for a new release") == {}
    index.add("torch", "77.0.0")
    variables |= (found := step("Look for a new release"))
    assert found == {"OLD": f"torch-{default}", "NEW": "torch-77.0.0"}
    step("Run both")
    step("Compare them")
    assert "torch/compiled" in (tmp_path / "summary.md").read_text()
    assert f"torch-{default} to torch-77.0.0: " in (tmp_path / "upgrade/report.md").read_text()


@pytest.mark.slow
def test_the_flake_evaluates_and_its_shell_links_only_the_drivers_libraries(tmp_path):
    require_engine("nix")
    for name, text in (("nixpkgs", NIXPKGS), ("ours", (ROOT / "flake.nix").read_text())):
        (tmp_path / name).mkdir()
        (tmp_path / name / "flake.nix").write_text(text)
    nix = ["nix", "--extra-experimental-features", "nix-command flakes", "eval", "--json"]
    nix += ["--offline", "--store", tmp_path / "store", "--option", "flake-registry", ""]
    nix += ["--override-input", "nixpkgs", f"path:{tmp_path}/nixpkgs", "--no-write-lock-file"]
    target = f"path:{tmp_path}/ours#devShells.x86_64-linux.default"
    shell = json.loads(subprocess.check_output([*nix, target]))
    assert shell["packages"] == [["nox"], "git", "ninja"]

    known = [
        ("libcuda.so.1", "libc6,x86-64", "/lib64"),
        ("libcuda.so.1", "libc6", "/lib32"),
        ("libnvidia-ml.so.1", "libc6,AArch64", "/lib64"),
        ("libcudart.so.12", "libc6,x86-64", "/lib64"),
        ("libc.so.6", "libc6,x86-64", "/lib64"),
    ]
    listing = "".join(f"\t{name} ({kind}) => {folder}/{name}\n" for name, kind, folder in known)
    ldconfig = script(tmp_path / "ldconfig", f"echo '{listing}'")
    hook = shell["shellHook"].replace("/sbin/ldconfig", str(ldconfig))
    variables = os.environ | {"XDG_CACHE_HOME": f"{tmp_path}/my cache"}
    path = subprocess.check_output(
        ["bash", "-ec", f'{hook}\necho "$LD_LIBRARY_PATH"'], env=variables
    )
    (driver,) = (tmp_path / "my cache/narrowbench").iterdir()
    assert path.decode() == f"/cc:/zlib:/numa:/run/opengl-driver/lib:{driver}\n"
    links = sorted(str(link.readlink()) for link in driver.iterdir())
    assert links == ["/lib64/libcuda.so.1", "/lib64/libnvidia-ml.so.1"]

    (nixos := tmp_path / "opengl").mkdir()
    hook = hook.replace("/run/opengl-driver/lib", str(nixos))
    for expected in (driver, nixos):
        command = ["bash", "-ec", f"{hook}\nprintenv TRITON_LIBCUDA_PATH"]
        assert subprocess.check_output(command, env=variables, text=True) == f"{expected}\n"
        (nixos / "libcuda.so.1").touch()
