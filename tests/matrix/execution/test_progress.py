"""How long a run says that it will take."""

import sys
from dataclasses import replace

import pytest

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.matrix import cli
from narrowbench.matrix.base import source
from narrowbench.matrix.execution import duration, execute
from narrowbench.matrix.execution.progress import RunProgress
from narrowbench.matrix.runners import Installation
from narrowbench.reports.analysis.advice.server_results import server_cells
from tests.matrix.advice.races import H100, QWEN, plan, race
from tests.matrix.advice.server_rows import GRAPHS, order, server
from tests.support import fake_nvml
from tests.support.stored import row


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (5, "a minute or less"),
        (70, "about a minute"),
        (310, "about 5 minutes"),
        (9999, "about 3 hours"),
    ],
)
def test_a_duration_is_rough(seconds, words):
    assert duration.in_words(seconds) == words


def test_the_time_left_follows_the_runs_own_pace(capsys):
    rows = [row("a/x", 1, m) for m in range(10)]
    progress = RunProgress(len(rows), verbose=False)
    progress.expect(rows, lambda cell: 60.0, 290.0, 1)
    assert "will take about 15 minutes, of which compiling takes about 5" in capsys.readouterr().err
    progress.compiled()
    for done in rows[:5]:
        progress.advance(replace(done, wall_s=124.0))
    assert capsys.readouterr().err.endswith("ok, about 10 minutes left\n")


def test_the_servers_of_advice_count_in_its_time_before_they_are_planned(capsys):
    question = plan(servers={"traffic": Traffic(users=[32])}).question
    progress, layer = RunProgress(1, verbose=False), row("a/x", 1)
    progress.expect_servers(duration.usual_servers(question, 1, verifies=True, compiles=True))
    progress.expect([layer], duration.measuring_s, 0, 1)
    # Three starts of 39 s that each compile for 90, and six of 30 s.
    assert "about 10 minutes, of which compiling takes about 4" in capsys.readouterr().err
    for turn in (1, 2, 3):
        progress.extend(server_cells(question.traffic, [], "vllm", "vllm/default", turn))
    progress.advance(layer)
    assert capsys.readouterr().err.endswith("ok, about 4 minutes left\n")


def test_advise_announces_its_servers_and_on_resuming_those_that_remain(
    tmp_path, monkeypatch, capsys
):
    fake_nvml.install(monkeypatch.setattr)
    monkeypatch.setattr(execute, "_run_share", lambda *arguments: None)
    monkeypatch.setattr(execute, "require_adapters_fit", lambda *arguments, verbose: None)
    monkeypatch.setattr(execute, "_install", lambda *arguments: Installation("0"))
    command = ["advise", QWEN, "vllm", "--users=32", "--jobs=16", f"--python={sys.executable}"]
    cli.main([*command, f"--out={tmp_path / 'new'}"])
    assert "about 8 minutes, of which compiling takes about 5" in capsys.readouterr().err

    gpu, harness = replace(H100, name="Fake GPU"), source.identify_harness()
    race(tmp_path / "old", {}, order(), gpu=gpu, harness=harness, server=server({GRAPHS: 2}))
    cli.main([*command, f"--out={tmp_path / 'old'}", "--verify", "--resume"])
    # Three starts each of the default and the advised server.
    assert "This will take about 4 minutes.\n" in capsys.readouterr().err
