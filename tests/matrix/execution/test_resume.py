"""`--resume`: what it keeps, what it runs again, and what it refuses."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from narrowbench.matrix import cli
from narrowbench.matrix.base.workspace import workspace
from tests.support import (
    ON_CPU,
    ON_STUB,
    cells_of,
    contenders,
    edit,
    narrowbench,
    pack_files,
    records,
    rounds_by_m,
    script,
    start_narrowbench,
    stored_lines,
    wait_until,
)
from tests.support.engines import SLOW_KERNEL, slow_run

PLAN = ["run", "torch", *slow_run(1, 2, 3)]
RUN = [*PLAN, *ON_STUB]
ROWS = "torch-2.16.0.jsonl"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    variables = os.environ | {"NARROWBENCH_CACHE": str(out.parent)}
    assert narrowbench(*RUN, "--out", out, env=variables).returncode == 0
    return out


@pytest.fixture
def out(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "results/earlier")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(("cut", "left"), [(1, 0), (200, 1)])
def test_a_cut_off_line_is_mended_and_only_its_cell_runs(out, unbroken, tmp_path, cut, left):
    os.truncate(out / ROWS, (out / ROWS).stat().st_size - cut)
    shutil.rmtree(out / "locks")
    result = narrowbench(*RUN, "--resume", cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    assert f"Resuming results/earlier: {8 - left} of 8 cells are finished." in result.stderr
    assert stored_lines(out)[: 8 - left] == stored_lines(unbroken)[: 8 - left]
    assert cells_of(out) == cells_of(unbroken)
    # One for the ceilings, and one for each of the user's two kernels.
    assert len(records(out, "process")) == 3 + left
    assert (out / "locks/torch-2.16.0.txt").is_file()


@pytest.mark.parametrize("suffix", [".gz", ".xz"])
def test_a_packed_run_is_found_and_resumed(out, unbroken, tmp_path, monkeypatch, capsys, suffix):
    os.truncate(out / ROWS, (out / ROWS).stat().st_size - 200)
    pack_files(out, suffix=suffix)
    pack_files(out, "locks/*", suffix)
    monkeypatch.chdir(tmp_path)
    assert cli.main([*map(str, RUN), f"--out={out}"]) == 2
    assert f"already holds run.jsonl{suffix}" in capsys.readouterr().err

    assert cli.main([*map(str, RUN), "--resume"]) == 0
    assert "7 of 8 cells are finished" in capsys.readouterr().err
    assert stored_lines(out)[:7] == stored_lines(unbroken)[:7]
    assert cells_of(out) == cells_of(unbroken)


@pytest.mark.parametrize("name", [f"{ROWS}.gz", "run.jsonl.gz"])
def test_a_cut_off_gzip_file_is_refused_and_left_as_it_was(out, capsys, name):
    pack_files(out)
    os.truncate(out / name, (out / name).stat().st_size - 30)
    before = contents(out)
    assert cli.main([*map(str, RUN), f"--out={out}", "--resume"]) == 2
    assert f"{name} is cut off or is not a gzip file" in capsys.readouterr().err
    assert contents(out) == before


def test_cells_whose_environment_never_started_are_tried_again(tmp_path, unbroken):
    broken, out = script(tmp_path / "python", "exit 7"), tmp_path / "out"
    assert narrowbench(*PLAN, "--device=cpu", "--python", broken, "--out", out).returncode == 1
    assert narrowbench(*RUN, "--out", out, "--resume").returncode == 0
    assert cells_of(out) == cells_of(unbroken)


def test_a_failure_is_a_result_and_is_not_tried_until_it_passes(out):
    edit(out / ROWS, '"status":"ok"', '"status":"wrong"')
    before = (out / ROWS).read_bytes()
    assert cli.main([*map(str, RUN), f"--out={out}", "--resume"]) == 1
    assert (out / ROWS).read_bytes() == before


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        (
            ["--rounds=2", "--lift-gates"],
            None,
            "only this command has torch/copy 2048x2048 in torch-2.16.0, round 2",
        ),
        (["--lift-gates"], None, "--lift-gates differs"),
        ([], ('"lock_digest":"', '"lock_digest":"0'), "the lock of torch-2.16.0 differs"),
        ([], ('"gpu":null', '"gpu":"H100"'), "its GPU model is H100"),
        ([], ('"harness_digest":"', '"harness_digest":"0'), "another harness measured it"),
        ([], ('"harness_digest":"', '"harness_digest":"0'), "in the version of narrowbench that"),
        ([], ('"timer":"host"', '"timer":"graph"'), "it has --timer graph"),
        ([], ('kernel.py":"', 'kernel.py":"0'), "your own files differ (slow_kernel.py)"),
    ],
)
def test_another_run_is_refused_and_left_as_it_was(out, capsys, options, change, message):
    if change:
        edit(out / "run.jsonl", *change)
    os.truncate(out / ROWS, (out / ROWS).stat().st_size - 200)
    before = contents(out)
    assert cli.main([*map(str, RUN), *options, f"--out={out}", "--resume"]) == 2
    assert message in capsys.readouterr().err
    assert contents(out) == before


def test_a_finished_run_can_get_more_rounds_and_keeps_its_rows(out, capsys):
    before, everything = (out / ROWS).read_bytes(), contents(out)
    more = [*map(str, RUN), "--rounds=3", f"--out={out}", "--resume"]
    assert (cli.main([*more, "--dry-run"]), contents(out)) == (0, everything)
    assert cli.main(more) == 0
    assert (out / ROWS).read_bytes().startswith(before)
    assert set(map(tuple, rounds_by_m(out).values())) == {(1, 1, 2, 2, 3, 3)}  # Two kernels.
    (run,) = records(out, "run")
    assert len(run["plan"]) == len(records(out, "measurement"))
    assert cli.main([*map(str, RUN), "--rounds=2", f"--out={out}", "--resume"]) == 2
    assert "it has --rounds 3" in capsys.readouterr().err


def test_a_new_run_never_overwrites_and_resume_needs_a_run(out, tmp_path):
    before = contents(out)
    assert "or add --resume" in narrowbench(*RUN, "--out", out).stderr
    (out / "run.jsonl").rename(tmp_path / "kept")
    assert "already holds" in narrowbench(*RUN, "--out", out, "--resume").stderr
    assert "finds no run in results/" in narrowbench(*RUN, "--resume", cwd=tmp_path).stderr
    (tmp_path / "kept").rename(out / "run.jsonl")
    assert contents(out) == before


@pytest.fixture
def held(tmp_path):
    """A run that waits in its third shape, and the log of its workers."""
    hold, log, out = (tmp_path / name for name in ("hold", "log", "out"))
    hold.touch()
    variables = os.environ | {"TEST_KERNEL_HOLD": str(hold), "TEST_KERNEL_LOG": str(log)}
    host = start_narrowbench(*RUN, "--out", out, env=variables)

    def waiting_worker(count):
        wait_until(lambda: log.exists() and log.read_text().count(" 3 ") == count)
        return int(log.read_text().split()[-3])

    waiting_worker(1)
    yield host, hold, out, waiting_worker
    host.kill()


def test_two_commands_cannot_resume_one_folder(held):
    result = narrowbench(*RUN, "--out", held[2], "--resume")
    assert (result.returncode, "is still writing to" in result.stderr) == (2, True)


@pytest.mark.parametrize(("kills", "status"), [(1, "ok"), (2, "error")])
def test_a_worker_killed_from_outside_gets_one_more_try(held, kills, status):
    host, hold, out, waiting_worker = held
    for count in range(kills):
        os.kill(waiting_worker(count + 1), signal.SIGKILL)
    hold.unlink()
    host.wait()
    assert [row["status"] for row in contenders(out)] == ["ok", "ok", status, "ok", "ok", "ok"]
    noted = [row["notes"] for row in contenders(out) if row["notes"]]
    assert noted == [["tried again, after a worker ended with signal 9, Killed"]]


@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small disk")
@pytest.mark.parametrize("full", ["results", "cache"])
@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_blames_no_kernel(tmp_path, full):
    (disk := tmp_path / "disk").mkdir()
    out, hold = (disk if full == "results" else tmp_path) / "out", tmp_path / "hold"
    cache = (disk if full == "cache" else tmp_path) / "cache"
    variables = os.environ | {"NARROWBENCH_CACHE": str(cache), "TEST_KERNEL_HOLD": str(hold)}
    run = ["run", "torch", *slow_run(*range(1, 9)), *ON_CPU, "--out", out]
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)
    try:
        hold.touch()
        host = start_narrowbench(*run, env=variables, stderr=subprocess.PIPE, text=True)
        wait_until(lambda: len(stored_lines(out)) == 4)
        subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=4k"], capture_output=True)
        hold.unlink()
        said, kept = host.communicate()[1], stored_lines(out)
        assert (host.returncode, "a disk is full" in said, "--resume" in said) == (1, True, True)
        assert 4 <= len(kept) < 18

        (disk / "filler").unlink()
        assert narrowbench(*run, "--resume", env=variables).returncode == 0
        assert stored_lines(out)[: len(kept)] == kept
        assert [row["status"] for row in contenders(out)] == ["ok"] * 16
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_killed_commands_scratch_is_cleared_and_a_live_ones_is_not(private_cache):
    dies = (
        "from narrowbench.matrix.base.workspace import *; import os\nwith workspace(): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", dies], cwd=SLOW_KERNEL.parents[2], check=True)
    with workspace() as live:
        for folder in (private_cache / "work").iterdir():
            os.utime(folder, (time.time() - 60,) * 2)
        with workspace() as later:
            assert set((private_cache / "work").iterdir()) == {live.parent, later.parent}
