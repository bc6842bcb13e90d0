"""`reproduce`, `profile` and the gate on a user's own build, with real workers."""

import hashlib
import json
import os
import pty
import shutil
import subprocess
import sys

import pytest

from narrowbench.matrix import cli
from narrowbench.matrix.catalog.environments.locks import read_lock, stored_lock
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from tests.support import (
    ON_CPU,
    ON_STUB,
    ROOT,
    STUB,
    cells_of,
    checkout_with_kernels,
    edit,
    narrowbench,
    pack_files,
    records,
    script,
)

ONE_CELL = ["--suite=fp8-gemm", "--shape=16x256x256", "--impl=torch/emulated"]


@pytest.fixture(scope="module")
def real_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("stored") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NARROWBENCH_CACHE", str(out.parent))
        assert narrowbench("run", "torch", *ONE_CELL, *ON_CPU, "--out", out).returncode == 0
    return out


@pytest.fixture
def original(real_run, tmp_path):
    return shutil.copytree(real_run, tmp_path / "original")


@pytest.mark.slow
def test_a_run_is_repeated_from_its_folder_alone_and_differences_are_named(original, tmp_path):
    root, out = checkout_with_kernels(tmp_path / "later", "correct"), tmp_path / "again"
    shutil.rmtree(root / "docker/torch-2.16.0")
    edit(root / "matrix/vendors/torch.toml", "2.16.0", "2.99.0")
    edit(original / "torch-2.16.0.jsonl", '"pytest":"', '"pytest":"0.')
    # A CPU's times are too noisy to judge, and those of another model are not.
    edit(original / "run.jsonl", '"gpu":null', '"gpu":"Another model"')
    options = ["--python", f"torch={sys.executable}", "--format=json"]
    result = narrowbench("reproduce", original, *options, "--out", out, root=root)

    report = json.loads(result.stdout)
    assert result.returncode == 0, result.stderr
    assert "inputs and accuracy agree in the 1 cell that" in report["conclusion"]
    named = {change["what"] for change in report["changes"]} - {"commit"}
    assert named == {"GPU", "harness digest", "harness/adapters/torch/faulty.py", "package pytest"}
    (old,), (new,) = (records(folder, "run") for folder in (original, out))
    assert new["environments"] == old["environments"]
    assert new["plan"] == [cell | {"round": turn} for turn in (1, 2, 3) for cell in old["plan"]]


@pytest.mark.parametrize("env", load_matrix().environments(), ids=lambda env: env.name)
def test_a_stored_lock_gives_back_the_files_that_build_it(env, tmp_path):
    lock = read_lock(env)
    (tmp_path / "stored.txt").write_bytes(lock.text.replace("\n", "\r\n").encode("utf-8-sig"))
    restored = stored_lock(tmp_path / "stored.txt", env.name, lock.digest)
    restored.write_files(tmp_path / "recipe")
    assert restored.source_build == env.source_build
    for file in env.folder.glob("*.txt"):
        assert (tmp_path / "recipe" / file.name).read_bytes() == file.read_bytes()


def with_lock(folder, text):
    lock = folder / "locks/torch-2.16.0.txt"
    digests = [hashlib.sha256(data).hexdigest() for data in (lock.read_bytes(), text.encode())]
    lock.write_text(text)
    edit(folder / "run.jsonl", *digests)


@pytest.mark.slow
def test_the_venv_runner_installs_the_stored_lock_and_not_the_checkouts(original, tmp_path):
    with_lock(original, f"six==1.16.0 \\\n    --hash=sha256:{'0' * 64}\n")
    result = narrowbench("reproduce", original, "--trust", "--out", tmp_path / "again")
    assert result.returncode == 1
    assert "hash mismatch" in result.stderr.lower()
    assert "six==1.16.0" in result.stderr


def test_a_dry_run_names_what_is_foreign_and_installs_nothing(original, private_cache, capsys):
    assert cli.main(["reproduce", str(original), "--dry-run"]) == 0
    assert "All are in narrowbench's own locks." in capsys.readouterr().err

    ours = (original / "locks/torch-2.16.0.txt").read_text()
    # One more hash would admit another wheel under a known name.
    extra_hash = f"\\\n    --hash=sha256:{'1' * 64} \\\n"
    source = f"# Built with: A=1\nodd==2 \\\n    --hash=sha256:{'0' * 64}\n"
    with_lock(original, ours.replace("torch==2.16.0 \\\n", f"torch==2.16.0 {extra_hash}") + source)
    assert cli.main(["reproduce", str(original), "--dry-run"]) == 0
    said = " ".join(capsys.readouterr().err.split())
    assert "form: torch==2.16.0, odd==2. It builds odd from source, with A=1." in said
    assert list(private_cache.iterdir()) == []


@pytest.mark.parametrize(("answer", "status"), [("\n", 2), ("y\n", 1)])
@pytest.mark.slow
def test_a_person_is_asked_before_foreign_packages_are_installed(
    original, tmp_path, answer, status
):
    with_lock(original, f"six==1.16.0 \\\n    --hash=sha256:{'0' * 64}\n")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer.encode())
    command = [sys.executable, ROOT / "narrowbench", "reproduce", original, "--out=again"]
    result = subprocess.run(command, cwd=tmp_path, stdin=terminal, stderr=terminal, check=False)
    assert result.returncode == status
    assert (tmp_path / "again").exists() == (answer == "y\n")
    assert b"six==1.16.0.\r\nInstall these?" in os.read(keyboard, 4000)


@pytest.mark.parametrize("suffix", [".gz", ".xz"])
def test_a_packed_folder_is_repeated(tmp_path, suffix):
    first, again = tmp_path / "first", tmp_path / "again"
    assert cli.main(["run", "torch", *ONE_CELL, *ON_STUB, "--rounds=3", f"--out={first}"]) == 0
    lock = (first / "locks/torch-2.16.0.txt").read_text()
    pack_files(first, suffix=suffix)
    pack_files(first, "locks/*", suffix)

    assert cli.main(["reproduce", str(first), f"--python={STUB}", f"--out={again}"]) == 0
    assert cells_of(again) == cells_of(first)
    assert (again / "locks/torch-2.16.0.txt").read_text() == lock


def gzipped_and_cut(name):
    def spoil(folder):
        pack_files(folder, name)
        os.truncate(folder / f"{name}.gz", 100)

    return spoil


def with_broken_link(folder):
    (folder / "locks/torch-2.16.0.txt").unlink()
    (folder / "locks/torch-2.16.0.txt.gz").symlink_to("gone")


def everywhere(old, new):
    def spoil(folder):
        for file in folder.glob("*.jsonl"):
            file.write_text(file.read_text().replace(old, new))

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / "locks/torch-2.16.0.txt").unlink(), "is missing, so torch-2.16.0 cannot"),
        (with_broken_link, "txt.gz is a broken link; copy the results again, with cp -rL"),
        (lambda f: edit(f / "locks/torch-2.16.0.txt", "2.16.0", "2.12.0"), "its digest differs"),
        (lambda f: with_lock(f, "--find-links wheels\n"), "line 1 is neither a pin nor a hash"),
        (lambda f: with_lock(f, "six==1 ; os_name == 'a' --no-index \\\n"), "line 1 is neither"),
        (lambda f: with_lock(f, "# Built with: A=$(true)\n"), "line 1 does not give"),
        (gzipped_and_cut("run.jsonl"), "run.jsonl.gz is cut off"),
        (gzipped_and_cut("locks/torch-2.16.0.txt"), "torch-2.16.0.txt.gz is cut off"),
        (everywhere("torch/emulated", "torch/later"), "torch/later for fp8-gemm, which this"),
        (everywhere("2.16.0", "../../x"), "is not the name of an environment"),
        (everywhere('"host"', '"sundial"'), "cannot measure with"),
        (everywhere('"gaussian"', '"w.safetensors","tensor":"up"'), "give that file with --inputs"),
    ],
)
def test_a_folder_that_cannot_be_repeated_is_refused_at_once(
    original, tmp_path, capsys, spoil, message
):
    spoil(original)
    assert cli.main(["reproduce", str(original), "--out", str(tmp_path / "again")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "again").exists()


def test_the_first_releases_results_are_understood(monkeypatch):
    orders = []
    monkeypatch.setattr(
        "narrowbench.matrix.commands.reproduce.execute",
        lambda order, where: orders.append(order) or sys.exit(0),
    )
    cli.main(["reproduce", str(ROOT / "reports/published/h100/gate-lifted")])
    assert orders[0].lift_gates
    assert [env.name for env in orders[0].envs] == ["sglang-0.5.15.post1"]


@pytest.mark.slow
def test_a_users_slower_build_fails_against_the_pin_in_one_run(tmp_path):
    root, out = checkout_with_kernels(tmp_path, "dawdles"), tmp_path / "out"
    mine = script(tmp_path / "mine", f'BUILD=slow exec {sys.executable} "$@"')
    options = [
        "--shape=16x256x256",
        "--impl=test/*",
        "--rounds=3",
        "--python",
        f"torch+mine={mine}",
    ]
    ran = narrowbench("run", "torch", "torch+mine", *options, *ON_CPU, "--out", out, root=root)
    result = narrowbench("compare", f"{out}@torch", f"{out}@torch+mine")

    assert (ran.returncode, result.returncode) == (0, 1), result.stderr
    assert "1 cell: 1 slower." in result.stderr


@pytest.mark.slow
def test_a_chrome_trace_holds_one_call_and_a_wrong_kernel_is_named(tmp_path):
    root, out = checkout_with_kernels(tmp_path, "biased"), tmp_path / "new folder/trace.json"
    options = ["--shape=16x256x256", "--impl=test/*", "--tool=chrome", "--out", out]
    result = narrowbench("profile", "torch", *options, *ON_CPU, root=root)

    assert result.returncode == 1
    assert "the kernel is wrong: before timing, in the first call" in result.stderr
    names = [event["name"] for event in json.loads(out.read_text())["traceEvents"]]
    assert names.count("aten::mm") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--suite=fp8-gemm"], "leave 6 cells; choose one"),
        (ONE_CELL, "Nsight Compute needs a GPU"),
        ([*ONE_CELL, "--ncu-options=--clock-control base"], "never changes a GPU's clocks"),
        ([*ONE_CELL, "--tool=chrome", "--ncu-options=-f"], "contradicts --tool chrome"),
        ([*ONE_CELL, "--tool=chrome", f"--out={__file__}"], "exists; choose another name"),
    ],
)
def test_profile_refuses(options, message, capsys):
    assert cli.main(["profile", "torch", *options, *ON_CPU]) == 2
    assert message in capsys.readouterr().err
