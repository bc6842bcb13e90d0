"""Extra rounds for noisy cells: who gets them, and that they are stored, resumed and repeated."""

import csv
import os
import random
import shutil
import statistics
from dataclasses import replace

import pytest

from narrowbench.harness.records.cells import Cell
from narrowbench.matrix import cli
from narrowbench.matrix.commands.reproduce import open_repeat
from narrowbench.matrix.planning.rounds import choose_cap, extra_round, in_rounds
from narrowbench.reports.analysis import noise
from narrowbench.reports.results.errors import ReportError
from narrowbench.reports.results.load import load_results
from tests.support import (
    ON_STUB,
    contenders,
    edit,
    narrowbench,
    rounds_by_m,
    start_narrowbench,
    stored_lines,
    wait_until,
)
from tests.support.engines import jittery_run

PLAIN = ["run", "torch", *jittery_run(1, 2, 3), *ON_STUB]
RUN = [*PLAIN, "--max-rounds=5"]
WHOLE = {1: [1, 2, 3], 2: [1, 2, 3, 4], 3: [1, 2, 3, 4, 5]}
NOISY = [100, 110, 90]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "run"
    result = narrowbench(
        *RUN, "--out", out, env=os.environ | {"NARROWBENCH_CACHE": str(out.parent)}
    )
    assert result.returncode == 0, result.stderr
    return out, result.stderr


def next_round(cap=6, role="contender", **times):
    cells = [Cell(env="e", suite="s", op="o", case={"m": 1}, impl=i, role=role) for i in times]
    stored = {
        replace(cell, round=number).key: time
        for cell in cells
        for number, time in enumerate(times[cell.impl], start=1)
    }
    return [(cell.impl, cell.round) for cell in extra_round(in_rounds(cells, 3), stored, cap)]


def test_only_a_noisy_contender_with_all_its_rounds_ok_gets_another():
    # With Student's 4.303 and a median's 1.2, steps of 0.6% reach 1.8%, and of 0.7% reach 2.1%.
    found = next_round(a=[99.4, 100, 100.6], b=[99.3, 100, 100.7], c=[*NOISY, None], d=NOISY[:2])
    assert found == [("b", 4)]
    assert next_round(role="yardstick", a=NOISY) == next_round(cap=3, a=NOISY) == []
    assert next_round(a=NOISY * 2) == []


def test_an_extra_round_that_was_interrupted_is_finished_first():
    assert next_round(a=[*NOISY, 100], b=NOISY) == [("b", 4)]


def test_stopping_when_quiet_favours_no_time_and_the_intervals_nearly_hold():
    draw, samples = random.Random(1), []
    for _ in range(4000):
        times = [100 * draw.lognormvariate(0, 0.01) for _ in range(3)]
        while len(times) < 6 and noise.is_noisy(times):
            times.append(100 * draw.lognormvariate(0, 0.01))
        samples.append(noise.time_of(times))
    assert statistics.mean(item.value for item in samples) == pytest.approx(100, abs=0.03)
    held = [low <= 100 <= high for low, high in (item.interval() for item in samples)]
    assert statistics.mean(held) > 0.9


@pytest.mark.parametrize(
    ("rounds", "asked", "device", "cap"),
    [(3, None, "cuda", 6), (1, None, "cuda", 1), (3, None, "cpu", 3), (2, 2, "cuda", 2)],
)
def test_the_cap(rounds, asked, device, cap):
    assert choose_cap(rounds, asked, device) == cap


@pytest.mark.parametrize(
    ("options", "message"),
    [("--rounds 3 --max-rounds 2", "is less than --rounds 3"), ("--max-rounds 4", "--rounds 2 or")],
)
def test_a_cap_that_cannot_work_is_refused(options, message, capsys):
    assert cli.main(["run", "torch", *options.split()]) == 2
    assert message in capsys.readouterr().err


def test_extra_rounds_have_fresh_processes_and_show_in_progress_and_reports(finished):
    out, said = finished
    assert rounds_by_m(out) == WHOLE
    assert len({row["process"] for row in contenders(out)}) == 5
    assert "round 4 of at most 5, for 2 noisy cells" in said
    for name in ("report.md", "report.summary.md"):
        assert "2 noisy cells got extra rounds, up to 5 in all." in (out / name).read_text()
    lines = csv.DictReader((out / "report.csv").read_text().splitlines())
    assert [line["rounds"] for line in lines if line["role"] == "contender"] == ["3", "4", "5"]


def test_a_cpu_run_gets_none_unless_it_asks(tmp_path):
    assert narrowbench(*PLAIN, "--out", tmp_path / "out").returncode == 0
    assert rounds_by_m(tmp_path / "out") == {m: [1, 2, 3] for m in (1, 2, 3)}


@pytest.mark.slow
def test_a_run_killed_in_an_extra_round_is_readable_and_resumes(finished, tmp_path):
    hold, out = tmp_path / "hold", tmp_path / "out"
    hold.touch()
    host = start_narrowbench(*RUN, "--out", out, env=os.environ | {"TEST_KERNEL_HOLD": str(hold)})
    try:
        wait_until(lambda: len(stored_lines(out)) == len(stored_lines(finished[0])) - 1)
    finally:
        host.kill()
        host.wait()
    kept = stored_lines(out)
    assert {row.status for row in load_results([out]).measurements} == {"ok"}

    other = narrowbench(*PLAIN, "--out", out, "--resume")
    assert (other.returncode, "it has --max-rounds 5" in other.stderr) == (2, True)
    for _ in range(2):
        assert narrowbench(*RUN, "--out", out, "--resume").returncode == 0
        assert (rounds_by_m(out), stored_lines(out)[:-1]) == (WHOLE, kept)


def test_a_repeat_plans_the_least_rounds_and_keeps_the_cap(finished):
    def planned(rounds=None, cap=None):
        order = open_repeat(finished[0], rounds, [], cap).spec
        return order.plan[-1].round, order.max_rounds

    assert [planned(), planned(cap=3), planned(7), planned(2, 9)] == [
        (3, 5),
        (3, 3),
        (7, 7),
        (2, 9),
    ]


@pytest.mark.parametrize("cap", ["4", "null"])
def test_a_row_past_the_cap_is_refused(finished, tmp_path, cap):
    out = shutil.copytree(finished[0], tmp_path / "out")
    edit(out / "run.jsonl", '"max_rounds":5', f'"max_rounds":{cap}')
    with pytest.raises(ReportError, match="is not in its run's plan"):
        load_results([out])
