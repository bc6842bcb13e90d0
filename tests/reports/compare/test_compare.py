"""Intervals, ties and the regression gate, on stored results."""

import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from narrowbench.harness.records.results import Clocks, Gpu, Process
from narrowbench.matrix import cli
from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.collate import collate
from narrowbench.reports.analysis.comparison_rules import Outcome, between
from narrowbench.reports.compare import as_gate, as_reproduction, compare
from narrowbench.reports.compare.sides import open_side
from narrowbench.reports.output import comparison as render
from narrowbench.reports.results.load import load_results
from tests.support import ROOT
from tests.support.stored import markdown_of, rounds, row, tables, write

STEADY = [100, 100.2, 99.9]


def scaled(factor, times=STEADY):
    return [time * factor for time in times]


@pytest.fixture
def gate(tmp_path, capsys):
    """Run the command. Gives its exit status and its JSON."""

    def run(old, new, *options, **changes):
        folders = write(tmp_path / "old", old), write(tmp_path / "new", new, run="b", **changes)
        status = cli.main(["compare", *map(str, folders), "--format=json", *options])
        return status, json.loads(capsys.readouterr().out)

    return run


def test_an_interval_is_students_t_on_the_logarithms():
    # The logarithms' deviation is 0.01, t is 4.303, and a median's error is 1.2 of a mean's.
    low, high = noise.time_of([1000 / 1.01005, 1000, 1010.05]).interval()
    assert (low, high) == pytest.approx((970.6, 1030.3), abs=0.1)
    assert noise.time_of([1000]).interval() is None


@pytest.mark.parametrize("count", [2, 3, 5, 10])
def test_intervals_hold_the_truth_as_often_as_they_claim(count):
    draw = random.Random(count)
    samples = [[100 * draw.lognormvariate(0, 0.01) for _ in range(count)] for _ in range(2000)]
    held = [low <= 100 <= high for low, high in (noise.time_of(s).interval() for s in samples)]
    assert 0.935 < sum(held) / len(held) < 0.975


def test_rounds_that_agree_to_the_tick_still_have_noise():
    assert between([1.728] * 3, [1.744] * 3) is not Outcome.FASTER
    assert between([1.728] * 3, [1.856] * 3) is Outcome.FASTER


def test_noise_among_hundreds_of_cells_raises_an_alarm_in_under_one_comparison_in_twenty():
    draw, alarms, caught = random.Random(1), 0, 0
    for _ in range(100):
        spreads = [0.003 * draw.lognormvariate(0, 0.6) for _ in range(200)]
        sides = [
            [[50 * draw.lognormvariate(0, s) for _ in range(3)] for _ in "ab"] for s in spreads
        ]
        intervals = [e.interval(200) for e in noise.pooled([noise.ratio_of(*s) for s in sides])]
        alarms += any(low > 1 for low, _ in intervals)
        caught += sum(1.05 * low > 1 for low, _ in intervals)
    assert alarms <= 5
    assert caught / 20_000 > 0.9


def test_a_lead_inside_the_noise_is_a_tie(tmp_path):
    rows = [*rounds("a/x", [100, 103, 98]), *rounds("b/x", [101, 99, 104])]
    rows += [
        *rounds("c/x", [120, 121, 119]),
        *rounds("a/x", STEADY, 1),
        *rounds("b/x", [102] * 3, 1),
    ]
    report = tables(markdown_of(write(tmp_path, rows)))
    assert [line["Winner"] for line in report["Time (µs)"][0]] == ["a/x = b/x", "a/x"]
    assert [line["Wins"] for line in report["Summary"][0]] == ["1 + 1 tied", "0 + 1 tied", "0"]


def test_one_round_says_that_it_has_no_interval(tmp_path):
    results = load_results([write(tmp_path, [row("a/x", 100), row("b/x", 101)])])
    assert collate(results)["time_low_us"].isna().all()
    assert "One round gives no interval" in markdown_of(tmp_path)


def test_an_interrupted_run_keeps_its_finished_rounds_and_says_so(tmp_path):
    folder = write(tmp_path, rounds("a/x", [100, 102, 500]))
    lines = (folder / "rows.jsonl").read_text().splitlines(keepends=True)
    (folder / "rows.jsonl").write_text("".join(lines[:2]))
    results = load_results([folder])
    assert collate(results)[["status", "rounds", "time_us"]].to_numpy().tolist() == [["ok", 2, 101]]
    assert "stopped early: 1 planned" in markdown_of(tmp_path)


@pytest.mark.parametrize(
    "spoilt", [{"status": "error", "input_digest": None}, {"input_digest": "other"}]
)
def test_one_bad_round_spoils_the_cell(tmp_path, spoilt):
    rows = rounds("a/x", STEADY)
    frame = collate(load_results([write(tmp_path, [*rows[:2], replace(rows[2], **spoilt)])]))
    assert (list(frame["status"]), frame["time_us"].count()) == (["error"], 0)


def process(env="env-1", **changes):
    gpu = Gpu(name="Test GPU", capability="9.0", card="c", max_sm_mhz=1980, peak_gb_s=3352)
    known = {"run": "", "process": env, "env": env, "runner": "venv", "image_id": None, "gpu": gpu}
    known |= {"lock_digest": "1", "python": "3.12", "cuda": "13.0", "nvcc": None}
    return Process(**known | {"packages": {"lib": "1.0"}, "lock_differences": []} | changes)


def test_a_shared_throttled_or_drifting_gpu_is_flagged(tmp_path):
    capped = {"throttle_reasons": ["power cap"]}
    rows = [
        row("shared", 10, clocks_after=Clocks(other_processes=1)),
        row("slow", 20, clocks_after=Clocks(measured_mhz=1500, **capped)),
        row("recovered", 30, clocks_before=Clocks(measured_mhz=1960, **capped)),
        row("cached", 0.25),
        *rounds("torch/copy", [700, 705, 770], op="copy", role="ceiling", flops=0),
    ]
    text = markdown_of(write(tmp_path, rows, [process()]))
    (line,) = tables(text)["Time (µs)"][0]
    assert [line[item.impl] for item in rows[:4]] == ["10.0.", "20.0‡", "30.0", "0.250¶"]
    assert "Another process was on the GPU during 1 cell of env-1" in text
    assert "The copy ceiling drifted by 10% between the rounds of env-1" in text


@pytest.mark.parametrize(
    ("new", "options", "verdict", "status"),
    [
        (scaled(1.0), [], "same", 0),
        (scaled(1.02), [], "same", 0),
        (scaled(1.02), ["--threshold=1"], "slower", 1),
        (scaled(1.05), [], "slower", 1),
        (scaled(1.05), ["--threshold=10"], "same", 0),
        (scaled(0.9), [], "faster", 0),
        ([100, 130, 90], [], "not enough data", 3),
        ([110], [], "slower", 1),
    ],
)
def test_verdicts_on_time(gate, new, options, verdict, status):
    found, report = gate(rounds("a/x", STEADY), rounds("a/x", new), *options)
    (cell,) = report["cells"]
    assert (cell["verdict"], found, report["exit_status"]) == (verdict, status, status)
    assert cell["ratio_low"] < cell["ratio"] < cell["ratio_high"]
    assert cell["ratio"] == pytest.approx(new[0] / 100)


def test_single_rounds_cannot_be_judged_however_far_apart(gate):
    status, report = gate([row("a/x", 100)], [row("a/x", 200)])
    assert (status, report["cells"][0]["ratio"], report["cells"][0]["ratio_low"]) == (3, 2, None)
    assert "--rounds 3" in report["conclusion"]


def test_intervals_widen_with_the_number_of_cells(gate, tmp_path):
    cells = [item for m in range(1, 9) for item in rounds("a/x", STEADY, m)]
    side = open_side(str(write(tmp_path / "one", cells[:3])))
    (alone,) = compare(side, side, 0.03).cells
    # Student's t with four degrees of freedom, at 0.05 / 8 and at 0.05.
    widening = (gate(cells, cells)[1]["cells"][0]["ratio_high"] - 1) / (alone.interval[1] - 1)
    assert widening == pytest.approx(5.261 / 2.776, rel=0.01)


@pytest.mark.parametrize(("slowed", "verdict"), [(1, "not enough data"), (8, "slower")])
def test_cells_that_slowed_together_share_the_allowance(gate, slowed, verdict):
    # Each ratio has t = 3.8, which passes Student's 2.776 for one test but not his 5.261 for eight.
    times = [98.7, 100, 101.3]
    old, new = (
        [
            item
            for m in range(8)
            for item in rounds("a/x", scaled(1.05 if m < n else 1, times), m + 1)
        ]
        for n in (0, slowed)
    )
    assert gate(old, new)[1]["cells"][0]["verdict"] == verdict


@pytest.mark.parametrize(("noisy", "status"), [([100, 130, 90], 0), ([130, 400, 150], 3)])
def test_one_noisy_cell_among_many_passes_unless_every_round_was_slower(gate, noisy, status):
    rest = [item for m in range(1, 11) for item in rounds("a/x", STEADY, m)]
    found, report = gate(rest + rounds("a/x", STEADY), rest + rounds("a/x", noisy))
    assert (found, report["cells"][0]["verdict"]) == (status, "not enough data")


@pytest.mark.parametrize(
    ("changes", "verdict", "reason", "status"),
    [
        *(
            ({"status": s, "reason": "why"}, "no longer ok", f"{s}: why", 1)
            for s in ("wrong", "error", "timeout", "unsupported")
        ),
        ({"kernel_error": 0.003}, "less accurate", "kernel error rose from 0.00166 to 0.003", 1),
        ({"kernel_error": 0.0017}, "faster", None, 0),
        ({"input_digest": "other"}, "not comparable", "they differ in input_digest", 3),
        ({"timer": "events"}, "not comparable", "they differ in timer", 3),
        ({"cache": "warm"}, "not comparable", "they differ in cache", 3),
        ({"power": "sustained"}, "not comparable", "they differ in power", 3),
    ],
)
def test_a_faster_cell_is_no_pass_if_it_lost_something(gate, changes, verdict, reason, status):
    found, report = gate(rounds("a/x", STEADY), rounds("a/x", scaled(0.5), **changes))
    (cell,) = report["cells"]
    assert (cell["verdict"], cell["reason"], found) == (verdict, reason, status)
    assert verdict != "not comparable" or cell["ratio"] is None


def test_runs_that_share_no_cell_cannot_be_judged(gate):
    status, report = gate(rounds("a/x", STEADY), rounds("b/x", STEADY))
    assert (status, report["cells"]) == (3, [])
    assert "Planned only in OLD, and not judged: 1 cell of a/x." in report["warnings"]


def test_an_upgrade_is_paired_with_what_it_replaced_and_the_changes_are_listed(tmp_path):
    old = write(tmp_path / "old", rounds("a/x", STEADY), [process()], harness_files={"a.py": "1"})
    newer = process("env-2", packages={"lib": "2.0", "extra": "1"}, cuda="13.2")
    rows = rounds("a/x", scaled(1.2), env="env-2")
    new = write(tmp_path / "new@night", rows, [newer], harness_files={"a.py": "2"})
    comparison = compare(open_side(str(old)), open_side(str(new)), 0.03)

    report = tables(render.as_markdown(comparison, as_gate(comparison)))
    assert [list(line.values()) for line in report["What changed"][0]] == [
        ["harness", "a.py", "1", "2"],
        ["env-1 to env-2", "CUDA", "13.0", "13.2"],
        ["env-1 to env-2", "package lib", "1.0", "2.0"],
        ["env-1 to env-2", "package extra", "absent", "1"],
    ]
    assert [
        (line["Ratio"], line["Verdict"]) for line in report["Cells to look at, worst first"][0]
    ] == [("1.200", "slower")]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("{0}@env-1 {0}@env+mine", 1, "1 slower"),
        ("{0}@env-1+mine {0}@env-2", 0, "1 faster"),
        ("{0}@env {0}@env+mine", 2, "'env' could be any of the run's environments: env-1, env-2"),
        ("{0}@other {0}", 2, "'other' is none of the run's environments: env-1, env-1+mine, env-2"),
        ("{0} {0}/absent", 2, "does not exist"),
        ("{0} {0} --threshold nan", 2, "--threshold must be from 0"),
    ],
)
def test_two_environments_of_one_run(tmp_path, capsys, arguments, status, message):
    builds = {"env-1": 1, "env-1+mine": 1.1, "env-2": 1}
    write(tmp_path, [r for env, by in builds.items() for r in rounds("a/x", scaled(by), env=env)])
    assert cli.main(["compare", *arguments.format(tmp_path).split()]) == status
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gpu", "factor", "changes", "status"),
    [
        ("Test GPU", 1.01, {}, 0),
        ("Test GPU", 0.8, {}, 1),
        ("Other GPU", 0.5, {}, 0),
        ("Other GPU", 0.5, {"input_digest": "other"}, 1),
        ("Other GPU", 0.5, {"kernel_error": 0.003}, 1),
        ("Other GPU", 0.5, {"status": "wrong"}, 1),
        ("Other GPU", 0.5, {"status": "unsupported"}, 3),
        ("Other GPU", 0.5, {"op_revision": 2, "input_digest": "other"}, 3),
    ],
)
def test_a_reproduction_judges_times_only_on_the_same_model(tmp_path, gpu, factor, changes, status):
    old = write(tmp_path / "old", rounds("a/x", STEADY))
    new = write(tmp_path / "new", rounds("a/x", scaled(factor), **changes), gpu=gpu)
    assert as_reproduction(compare(open_side(str(old)), open_side(str(new)), 0.05)).status == status


def test_across_gpus_ranks_and_roofline_fractions_are_shown(tmp_path):
    def side(name, gpu, copy_us, times):
        rows = [
            row(impl, time, math_dtype=None)
            for impl, time in zip(("a/x", "b/x"), times, strict=True)
        ]
        rows.append(row("torch/copy", copy_us, op="copy", role="ceiling", math_dtype=None))
        return open_side(str(write(tmp_path / name, rows, gpu=gpu)))

    comparison = compare(side("old", "A", 8, (10, 16)), side("new", "B", 4, (10, 5)), 0.05)
    report = tables(render.as_markdown(comparison, as_reproduction(comparison)))
    assert [list(line.values())[3:] for line in report["Each cell on both GPUs"][0]] == [
        ["1", "2", "0.80", "0.40"],
        ["2", "1", "0.50", "0.80"],
    ]
    assert as_gate(comparison).status == 3


def test_a_vendors_name_means_its_default_among_several_versions(tmp_path):
    write(tmp_path, [r for env in ("env-1", "env-2") for r in rounds("a/x", scaled(1), env=env)])
    assert [env.name for env in open_side(f"{tmp_path}@env", ["env-2"]).envs] == ["env-2"]


def test_a_cell_that_is_ok_on_neither_side_is_counted_apart(tmp_path, capsys):
    rows = [*rounds("a/x", STEADY), row("a/absent", None, status="unsupported")]
    folders = write(tmp_path / "old", rows), write(tmp_path / "new", rows, run="b")
    assert cli.main(["compare", *map(str, folders)]) == 0
    assert capsys.readouterr().out.splitlines()[:2] == [
        "Passed: no regression. Covers 1 of OLD's 1 cell and 1 of NEW's 1.",
        "1 cell: 1 same. 1 other is ok on neither side.",
    ]


@pytest.mark.parametrize("errors", [subprocess.STDOUT, subprocess.PIPE], ids=["merged", "apart"])
def test_each_log_gets_the_verdict_once(tmp_path, errors):
    rows = rounds("a/x", STEADY)
    folders = write(tmp_path / "old", rows), write(tmp_path / "new", rows, run="b")
    command = [sys.executable, ROOT / "narrowbench", "compare", *folders]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, text=True, check=True)
    logs = [log for log in (done.stdout, done.stderr) if log is not None]
    assert {log.count("Passed: no regression.") for log in logs} == {1}
