"""The command itself. The stub's kernels all take as long as each other."""

import json
import re
import shutil
import sys

import pytest

from narrowbench.matrix.base.source import identify_harness
from narrowbench.matrix.catalog.models.lookup import load_models
from narrowbench.matrix.commands.publish import published_files
from tests.matrix.advice.races import QWEN, plan, race
from tests.support import ON_STUB, STUB, contenders, narrowbench, strict_json

OPTIONS = ["vllm", "--m", "4", "--impl=vllm/marlin", "--rounds=2", "--max-rounds=2", *ON_STUB]
OPTIONS.append("--layers-only")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("advice")
    (folder / "config.json").write_text(json.dumps(load_models().configs[QWEN]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NARROWBENCH_CACHE", str(folder / "cache"))
        result = narrowbench("advise", folder / "config.json", *OPTIONS, "--out", folder / "out")
    assert result.returncode == 0, result.stderr
    return folder, result


def test_the_screen_has_the_models_path_and_the_files_do_not(finished):
    folder, result = finished
    assert f"Keep the default:\n\n    vllm serve {folder}\n" in result.stdout
    assert "on the CPU" in result.stdout
    assert {row["round"] for row in contenders(folder / "out")} == {1, 2}
    stored = (folder / "out/advice.json").read_text()
    assert strict_json(stored)["engines"][0]["command"] == f"vllm serve {folder.name}"
    assert "\n- --moe-backend: keep the default." in (folder / "out/advice.md").read_text()
    assert str(folder) not in stored + (folder / "out/advice.md").read_text()


def test_report_makes_the_advice_again(finished, tmp_path):
    out = finished[0] / "out"
    opening = (out / "advice.md").read_text() + "\nThe report below ranks the kernels of one layer"
    assert narrowbench("report", out).stdout.startswith(opening)
    narrowbench("report", out, "--format=csv", "--out", tmp_path)
    for name in ("advice.md", "advice.json"):
        assert (tmp_path / name).read_text() == (out / name).read_text()


def test_a_summary_opens_with_the_advice_but_not_its_details(finished):
    out = finished[0] / "out"
    opening = narrowbench("report", out, "--format=summary").stdout.partition("The report below")[0]
    assert "vllm serve" in opening
    assert (whole := (out / "advice.md").read_text()).startswith(opening.rstrip())
    assert "µs in one step, on the device" in whole.removeprefix(opening.rstrip())


@pytest.mark.parametrize("as_set", [False, True])
@pytest.mark.slow
def test_a_report_of_several_runs_keeps_the_advice_of_each_and_names_its_model(tmp_path, as_set):
    models = {"experts": QWEN, "dense": "Qwen/Qwen3-32B-FP8"}
    runs = [race(tmp_path / name, {}, plan(model, quick=True)) for name, model in models.items()]
    (tmp_path / "runs.json").write_text(json.dumps({"runs": list(models)}))
    folders = [tmp_path] if as_set else [run.folder for run in runs]
    opening = narrowbench("report", *folders).stdout.partition("The report below ranks")[0]
    assert re.findall(r"^vllm serve (.*)", opening, re.MULTILINE) == list(models.values())

    written = narrowbench("report", *folders, "--format=html", "--out", tmp_path / "site")
    assert "Advice is written for one run at a time" in written.stderr
    index = (tmp_path / "site/index.html").read_text()
    assert all(f"Test GPU, {model}, " in index for model in models.values())


def test_a_dry_run_lists_the_backends_and_needs_no_gpu(tmp_path, private_cache):
    result = narrowbench("advise", QWEN, "vllm", "--dry-run", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(impl in result.stdout for impl in ("vllm/deepgemm", "vllm/linear-cutlass"))
    assert [*tmp_path.iterdir(), *private_cache.iterdir()] == []


def test_a_dry_run_names_the_flags_that_only_servers_try(tmp_path):
    said = narrowbench("advise", QWEN, "vllm", "--verify", "--rounds=4", "--dry-run", cwd=tmp_path)
    for words in ("--gpu-memory-utilization 0.9", "--kv-cache-dtype fp8", "start 4 more times"):
        assert words in said.stderr


def test_a_dry_run_of_a_finished_race_has_nothing_left(tmp_path):
    """Its losers have one round, and are owed no more."""
    race(tmp_path, {}, harness=identify_harness())
    again = ["--layers-only", "--resume", "--dry-run", "--out", tmp_path]
    said = narrowbench("advise", QWEN, "vllm", *again).stderr
    assert "Dry run: 0 measurements of 0 cells" in said
    assert "round" not in said.replace(str(tmp_path), "")


def test_a_part_of_a_name_and_a_cpu_are_warned_of_before_anything_is_installed(tmp_path):
    warned = narrowbench("advise", "Qwen3-32B", "vllm", "--device=cpu", "--dry-run", cwd=tmp_path)
    assert "Taking Qwen3-32B to mean Qwen/Qwen3-32B-FP8." in warned.stderr
    assert "--device cpu can give no advice" in warned.stderr
    quiet = narrowbench("advise", "qwen3-32b-fp8", "vllm", "--dry-run", cwd=tmp_path)
    assert quiet.stderr.startswith("Dry run: ")
    assert "That is round 1. A backend that may win would get up to 6 rounds." in quiet.stderr


@pytest.mark.slow
def test_a_run_with_no_times_gives_no_command_line(tmp_path):
    here = ["--device=cpu", "--python", sys.executable, "--out", tmp_path]
    result = narrowbench("advise", "gpt-oss-20b", "vllm", "--quick", "--layers-only", *here)
    assert result.returncode == 1
    for text in (result.stdout, (tmp_path / "advice.md").read_text()):
        assert "There is no advice, since no backend has a time." in text
        assert "this is a CPU run" in text
        assert "vllm serve" not in text


def test_publishing_makes_the_advice_again(finished):
    out = finished[0] / "out"
    assert published_files(out)["advice.md"] == (out / "advice.md").read_text()


@pytest.mark.slow
def test_a_run_that_stopped_in_a_later_round_resumes_but_not_with_another_question(
    finished, tmp_path
):
    folder, out = finished[0], shutil.copytree(finished[0] / "out", tmp_path / "out")
    rows = out / "vllm-0.36.0.jsonl"
    kept = "".join(rows.read_text().splitlines(keepends=True)[:-2])
    rows.write_text(kept)
    other = narrowbench("advise", folder, *OPTIONS, "--m", "4", "--resume", "--out", out)
    assert (other.returncode, "with other options" in other.stderr) == (2, True)

    dry = narrowbench("advise", folder, *OPTIONS, "--resume", "--dry-run", "--out", out)
    assert "Dry run: 2 measurements of 2 cells" in dry.stderr
    assert "That is round 1" not in dry.stderr

    assert narrowbench("advise", folder, *OPTIONS, "--resume", "--out", out).returncode == 0
    assert rows.read_text().startswith(kept)
    assert len(contenders(out)) == len(contenders(folder / "out"))


@pytest.mark.slow
def test_reproduce_gives_the_advice_of_its_own_times(finished, tmp_path):
    result = narrowbench("reproduce", finished[0] / "out", "--python", STUB, "--out", tmp_path)
    assert "Advice:" in result.stderr
    (engine,) = strict_json((tmp_path / "advice.json").read_text())["engines"]
    assert engine["flags"][0]["backends"][0]["rounds"] == 3


@pytest.mark.slow
def test_a_server_that_cannot_start_keeps_the_advice_and_fails_only_verify(finished, tmp_path):
    """The stub's Python has no torch."""
    command = ["advise", finished[0], *OPTIONS[:-1], "--out", tmp_path]
    result = narrowbench(*command)
    assert (result.returncode, "Keep the default:" in result.stdout) == (0, True)
    assert "The server failed: ModuleNotFoundError: No module named 'torch'" in result.stdout
    assert narrowbench(*command, "--verify", "--resume").returncode == 1


@pytest.mark.parametrize("option", [["--layers-only"], ["--tp-sizes=2", "--ep-sizes=2"]])
def test_what_verify_cannot_do_is_refused_before_anything_is_measured(tmp_path, option):
    result = narrowbench("advise", QWEN, "--verify", *option, *ON_STUB, "--out", tmp_path / "out")
    assert (result.returncode, "--verify needs a server" in result.stderr) == (2, True)
    assert not (tmp_path / "out").exists()
