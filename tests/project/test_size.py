"""Every transfer to a GPU host carries the checkout, so it stays small."""

import os
import shutil
import subprocess
import sys

import pytest

from narrowbench.matrix.commands import publish
from tests.support import ROOT, cells_of, copy_checkout, pack_files, text_of


def tracked_bytes(*paths):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    names = subprocess.check_output(["git", "ls-files", "-z", *paths], cwd=ROOT).split(b"\0")
    files = [ROOT / os.fsdecode(name) for name in names if name]
    return sum(file.lstat().st_size for file in files if file.exists())


def test_the_checkout_is_under_15_mb_even_when_the_published_results_use_their_budget():
    assert tracked_bytes("reports/published") <= publish.MOST_BYTES
    assert 0 < tracked_bytes(":!reports/published") < 15_000_000 - publish.MOST_BYTES


def test_runs_share_a_lock_and_it_goes_with_the_last_of_them(tmp_path):
    for run, text in {"a": b"same", "a/b": b"same", "c": b"other"}.items():
        (tmp_path / run / "locks").mkdir(parents=True)
        (tmp_path / run / "run.jsonl").write_text("{}")
        (tmp_path / run / "locks/torch.txt").write_bytes(text)
        publish.pack(tmp_path / run)

    def stored():
        publish.share_locks(tmp_path)
        return sorted(text_of(file) for file in (tmp_path / "shared-locks").iterdir())

    assert stored() == stored() == ["other", "same"]
    locks = [tmp_path / run / "locks/torch.txt.xz" for run in ("a", "a/b", "c")]
    assert [text_of(lock) for lock in locks] == ["same", "same", "other"]
    assert not any(lock.readlink().is_absolute() for lock in locks)
    shutil.rmtree(tmp_path / "c")
    shutil.rmtree(tmp_path / "a/b")
    assert stored() == ["same"]


def test_published_results_are_packed():
    assert list(publish.PUBLISHED.rglob("*.jsonl")) == list(publish.PUBLISHED.rglob("*.gz")) == []


@pytest.mark.slow
def test_nox_publish_packs_a_new_run_and_fails_past_the_budget(tmp_path):
    root, run = copy_checkout(tmp_path), ROOT / "tests/project/first_release/results"
    published = root / "reports/published"
    shutil.copytree(run, published / "h100")
    pack_files(published / "h100", "run.jsonl", ".gz")
    (published / "h100/report.html").write_text("made by the run")

    def nox():
        command = [sys.executable, "-m", "nox", "--script-mode=none", "-s", "publish"]
        return subprocess.run(command, cwd=root, capture_output=True, text=True)

    result = nox()
    assert result.returncode == 0, result.stderr
    assert sorted(file.name for file in (published / "h100").iterdir()) == [
        "locks",
        "pages",
        "report.md",
        "run.jsonl.xz",
        "torch-2.11.0.jsonl.xz",
        "user",
    ]
    assert cells_of(published / "h100") == cells_of(run)

    (published / "h100/logs").mkdir()
    (published / "h100/logs/long.log").write_bytes(bytes(publish.MOST_BYTES))
    result = nox()
    assert result.returncode == 1
    assert f"and the limit is {publish.MOST_BYTES / 1e6:g}; remove the runs" in result.stderr
