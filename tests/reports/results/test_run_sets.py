"""A folder whose `runs.json` joins the runs inside it."""

import json
import re
from dataclasses import replace

import pytest

import narrowbench as api
from narrowbench.harness.records.results import METHODS, PlannedEnvironment
from narrowbench.matrix import cli
from narrowbench.reports.results.errors import ReportError
from narrowbench.reports.results.load import load_results
from tests.support import ON_STUB, STUB, contenders, records
from tests.support.stored import markdown_of, rounds, write

COPY = {"suite": "ceilings", "op": "copy", "case": {"m": 8, "k": 8}, "role": "ceiling"}


def steady(impl, time_us, **changes):
    return rounds(impl, [time_us * 0.999, time_us, time_us * 1.001], **changes)


def joined(folder, encoding="utf-8", **listed):
    (folder / "runs.json").write_text(json.dumps({"runs": ["a", "b"], **listed}), encoding)
    return folder


@pytest.fixture
def two_runs(tmp_path):
    (folder := tmp_path / "set").mkdir()
    ceiling = steady("torch/copy", 1, **COPY)
    write(folder / "a", [*ceiling, *steady("a/x", 10), *steady("a/x", 30, env="env-0")], run="a")
    write(folder / "b", [*ceiling, *steady("b/x", 20, suite="other")], run="b")
    write(folder / "unlisted", steady("c/x", 5), run="c")
    return folder


def times_in(*folders):
    frame = api.load_frame(*folders).query("role == 'contender'")
    return sorted(frame["time_us"].round(6))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_set_gives_its_listed_runs_and_environments(two_runs, encoding):
    assert times_in(joined(two_runs, encoding)) == [10, 20, 30]
    assert times_in(joined(two_runs, encoding, envs=["env-1"])) == [10, 20]
    assert [env.name for env in load_results([two_runs]).runs["a"].environments] == ["env-1"]


def test_names_may_be_written_as_on_a_command_line(two_runs):
    assert times_in(joined(two_runs, runs=["a/", "./b"], envs=["env"])) == [10, 20, 30]


def test_a_folder_of_runs_with_no_list_says_how_to_join_them(two_runs):
    with pytest.raises(ReportError, match=r"To join its 3 runs, list them in runs\.json"):
        load_results([two_runs])


def test_a_warning_tells_apart_two_runs_of_one_environment(tmp_path):
    for name, time_us in (("a", 1), ("b", 2)):
        write(tmp_path / name, steady("torch/copy", time_us, flops=0, **COPY), run=name)
    assert "100% higher in env-1 (run a) than in env-1 (run b)" in markdown_of(joined(tmp_path))


def test_a_set_hides_nothing_of_another_folder_that_is_given(two_runs):
    joined(two_runs, envs=["env-0"])
    assert times_in(two_runs) == [30]
    assert times_in(two_runs, two_runs / "unlisted") == [5, 30]
    assert times_in(two_runs / "a", two_runs) == times_in(two_runs, two_runs / "a") == [10, 30]


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ({"runs": ["a", "../set/b"]}, "'../set/b' is not the name of a folder beside it"),
        ({"runs": ["/etc"]}, "'/etc' is not the name of a folder beside it"),
        ({"runs": ["a\0"]}, "'a\\x00' is not the name of a folder beside it"),
        ({"runs": []}, "runs: List should have at least 1 item"),
        ({"runs": ["a", "gone"]}, "runs.json lists 'gone', but there is no such folder"),
        ({"env": ["env-1"]}, 'the keys are "runs" and "envs", not "env"'),
        ({"envs": ["env-2"]}, "environment 'env-2', but its runs have only env-0, env-1"),
        ({"envs": []}, "envs: List should have at least 1 item"),
        ({"runs": [".."]}, "'..' is not the name of a folder beside it"),
    ],
)
def test_a_bad_list_is_refused_with_its_cause(two_runs, listed, message):
    with pytest.raises(ReportError, match=re.escape(message)):
        load_results([joined(two_runs, **listed)])


def test_a_list_that_is_not_json_is_named(two_runs):
    (two_runs / "runs.json").write_bytes(b"\xff{")
    with pytest.raises(ReportError, match=r"runs\.json: Invalid JSON"):
        load_results([two_runs])


@pytest.mark.parametrize(("time_us", "status"), [(20, 0), (22, 1)])
def test_one_run_is_gated_against_every_run_of_a_set(two_runs, tmp_path, capsys, time_us, status):
    new = write(tmp_path / "new", [*steady("a/x", 10), *steady("b/x", time_us, suite="other")])
    assert (
        cli.main(["compare", str(joined(two_runs, envs=["env-1"])), str(new), "--strict"]) == status
    )
    assert "Covers 2 of OLD's 2 cells and 2 of NEW's 2" in capsys.readouterr().out


def locked(digest):
    return [
        PlannedEnvironment(
            name="env-1", vendor="env", version="1", lock_digest=digest, libraries=[]
        )
    ]


@pytest.mark.parametrize(
    ("suite", "changes", "cause"),
    [
        ("fp8-gemm", {}, "both have a/x at 64x4096x4096 scales=float32 in env-1"),
        (
            "other",
            {"gpu": "Another GPU"},
            "the GPU is Test GPU in one and Another GPU in the other",
        ),
        (
            "other",
            {"method": replace(METHODS["cuda"], cache="warm")},
            "the cache is cold in one and warm",
        ),
        (
            "other",
            {"environments": locked("2")},
            "the lock of env-1 is 1 in one and 2 in the other",
        ),
        ("other", {"user_files": {"mine.py": "2"}}, "the digest of mine.py is 1 in one"),
    ],
)
def test_runs_that_could_not_have_been_one_are_not_compared(
    tmp_path, capsys, suite, changes, cause
):
    write(tmp_path / "a", steady("a/x", 10), run="a", user_files={"mine.py": "1"})
    write(tmp_path / "b", steady("a/x", 10, suite=suite), run="b", **changes)
    assert cli.main(["compare", str(joined(tmp_path)), str(tmp_path / "a")]) == 2
    said = " ".join(capsys.readouterr().err.split())
    assert f"{tmp_path / 'b'} (run b) cannot stand for one run: {cause}" in said


def test_no_run_is_written_over_a_set(two_runs, capsys):
    assert cli.main(["run", "torch", *ON_STUB, "--out", str(joined(two_runs))]) == 2
    assert "already holds runs.json" in capsys.readouterr().err


@pytest.mark.slow
def test_a_set_is_reproduced_as_one_run(tmp_path, capsys):
    folder, again = tmp_path / "set", tmp_path / "again"
    for name, suite in (("a", "fp8-quant"), ("b", "nvfp4-quant")):
        options = [f"--suite={suite}", "--quick", "--impl=torch/compiled", f"--out={folder / name}"]
        assert cli.main(["run", "torch", *ON_STUB, *options]) == 0
    repeat = ["reproduce", str(joined(folder)), f"--python=torch={STUB}", "--rounds=1"]
    cli.main([*repeat, f"--out={again}"])

    def cells(rows):
        return sorted(str([row[name] for name in ("op", "case", "impl", "status")]) for row in rows)

    assert cells(contenders(again)) == cells(contenders(folder / "a") + contenders(folder / "b"))
    assert len(records(again, "measurement", op="copy")) == 1
    assert cli.main([*repeat, "--resume", f"--out={folder / 'b'}"]) == 2
    assert "the folder of the repeat" in capsys.readouterr().err
