"""The summary: what to use and avoid, and what it must not claim."""

import re
from dataclasses import replace

import pytest

from narrowbench.harness.records.results import Activity
from narrowbench.matrix.commands.report import open_report
from narrowbench.reports.output.markdown import markdown_files
from narrowbench.reports.output.outline import outline
from narrowbench.reports.output.summary import MOST_FAULTS
from tests.reports.analysis.test_findings import MODEL, bf16, lines, on_weight
from tests.reports.analysis.test_unranked import GPU, PROCESS
from tests.support.stored import markdown_of, rounds, row, tables, write


def cast(impl, time_us):
    return row(impl, time_us, op="fp8-quant", suite="fp8-quant", case={"m": 1, "k": 128})


def test_findings_go_by_time_at_stake_and_our_kernels_are_only_headroom(tmp_path):
    rows = [cast("a/x", 1), cast("b/y", 9), cast("torch/emulated", 900)]
    rows += [row("a/x", 100), row("b/y", 150), row("c/z", 110), row("narrowbench/triton", 40)]
    text = markdown_of(write(tmp_path, rows))
    assert lines(text, "Use") == [
        ["fp8-gemm", "M = 64", "a/x", "50.0", "b/y"],
        ["fp8-quant", "M = 1", "a/x", "8.00", "b/y"],
    ]
    assert lines(text, "Avoid") == [
        ["fp8-gemm", "b/y", "M = 64", "1/1", "1.50x", "a/x", "50.0"],
        ["fp8-quant", "b/y", "M = 1", "1/1", "9.00x", "a/x", "8.00"],
    ]
    assert lines(text, "Headroom") == [
        ["fp8-gemm", "narrowbench/triton", "M = 64", "1/1", "2.50x", "a/x", "60.0"]
    ]


def test_a_range_to_avoid_takes_in_no_size_at_which_the_kernel_keeps_up(tmp_path):
    rows = [row("a/x", 100, m) for m in (1, 2, 4, 8, 16)]
    for impl, apart in (("b/y", 200), ("narrowbench/triton", 50)):
        rows += [row(impl, 101 if m in (2, 4) else apart, m) for m in (1, 2, 4, 8, 16)]
    text = markdown_of(write(tmp_path, rows))
    for title in ("Avoid", "Headroom"):
        assert [line[2:4] for line in lines(text, title)] == [["M = 1, 8 to 16", "3/5"]]


def test_beating_our_own_emulation_is_no_finding(tmp_path):
    text = markdown_of(write(tmp_path, [row("narrowbench/triton", 1), row("torch/emulated", 34)]))
    assert not tables(text).keys() & {"Use", "Avoid", "Headroom", "Fastest kernels"}
    assert "No library's kernel has a time for fp8-gemm." in text


def test_the_advice_says_where_bf16_is_faster_and_that_a_kernel_was_wrong(tmp_path):
    rows = [row("a/x", 10, 1), row("a/x", 10, 2), row("b/y", 10.1, 2), row("a/x", 80, 64)]
    rows += [
        bf16(20, 1),
        bf16(20, 2),
        bf16(40, 64),
        row("a/x", None, 3, status="wrong", reason="no"),
    ]
    assert [line[1:4] for line in lines(markdown_of(write(tmp_path, rows)), "Use")] == [
        ["M = 1 to 2", "a/x (wrong on other cases)", "2.00x"],
        ["M = 64", "BF16, or to save memory a/x (wrong on other cases)", "0.50x"],
    ]


@pytest.mark.parametrize(
    ("times", "is_named"),
    [([10, 10, 10, 40], True), ([10, 10, 40, 40], False), ([90, 90, 90, 200], False)],
)
def test_a_shape_that_drives_a_mean_is_named_with_its_trace(tmp_path, times, is_named):
    def traced(impl, time, m, size, registers):
        kernel = Activity(
            name=f"void gemm<{size}, 4>()", start_us=0, end_us=time, registers=registers
        )
        return row(impl, time, m, kernels=[kernel])

    rows = [traced("a/x", 10, m, 64, 96) for m in range(1, 5)]
    rows += [traced("b/y", time, m + 1, 0, 255) for m, time in enumerate(times)]
    text = markdown_of(write(tmp_path, rows))
    assert ("Where one shape drives a mean" in text) is is_named
    assert is_named is (
        "b/y takes 40.0 µs at 4x4096x4096, where a/x takes 10.0. Over all 4 shapes its time is "
        "1.41x the rival's, and without this one 1.00x. Both spend most in gemm, but its template "
        "arguments are 0 where the rival's are 64. It takes 255 registers a thread; the rival "
        "takes 96" in text
    )


def test_what_is_unsupported_is_folded_by_its_reason(tmp_path):
    def refused(impl, m, reason):
        return row(impl, None, m, status="unsupported", reason=reason)

    rows = [refused(impl, m, "needs a newer GPU") for impl in ("a/x", "b/y") for m in (1, 2)]
    rows += [refused("c/z", m, f"needs M to be a multiple of 4; it is {m}") for m in (1, 2)]
    text = markdown_of(write(tmp_path, [*rows, row("d/w", None, status="error", reason="broke")]))
    assert [line[:3] for line in lines(text, "Unsupported")] == [
        ["4", "needs a newer GPU", "a/x, b/y"],
        ["2", "needs M to be a multiple of 4; it is 1, 2", "c/z"],
    ]
    assert "- d/w in env-1 fails in 1 fp8-gemm case: broke." in text
    assert len(lines(text, "Not measured, by kernel")) == 4


@pytest.mark.parametrize("apart", [None, "run", "card"])
@pytest.mark.parametrize("time", [105, 120])
def test_rivals_that_ran_apart_need_a_wider_lead(tmp_path, apart, time):
    first, second = rounds("a/x", [100] * 3, process="p"), rounds("b/y", [time] * 3, process="q")
    other = replace(PROCESS, process="q", gpu=replace(GPU, card="b" if apart == "card" else "a"))
    if apart == "run":
        folders = write(tmp_path / "1", first), write(tmp_path / "2", second, run="second")
    else:
        folders = [write(tmp_path, first + second, [PROCESS, other])]
    found = tables(markdown_of(*folders))
    (line,), (use,) = found["Time (µs)"][0], found["Use"][0]
    assert line["Winner"] == use["Use"] == ("a/x = b/y" if apart and time == 105 else "a/x")
    assert line["Lead"].endswith("≈") is bool(apart)


def test_a_kernel_that_was_measured_again_is_ranked_by_its_latest_run(tmp_path):
    first = write(tmp_path / "1", [row("a/x", 1), row("c/z", 2)], run="1")
    again = [row("a/x", 30), row("b/y", 20), row("c/z", None, status="wrong", reason="no")]
    text = markdown_of(first, write(tmp_path / "2", again, run="2"))
    assert lines(text, "Use")[0][2] == "b/y"
    assert [line[1] for line in lines(text, "Avoid")] == ["a/x (run 2)"]


def test_the_findings_stay_under_200_lines_with_every_list_full(tmp_path):
    times = {"a/x": (10, 30, 10, 30), "b/y": (11, 33, 11, 900), "narrowbench/x": (1, 1, 1, 1)}
    times["c/z"] = (20, 20, 20, 20)
    suites = [f"suite {index}/.." for index in range(16)]
    rows = [
        row(impl, time, m + 1, suite=suite)
        for suite in suites
        for impl, own in times.items()
        for m, time in enumerate(own)
    ]
    rows += [on_weight("a/x", 5, 1, n, suite="conditions") for n in (1, 2)]
    for index in range(MOST_FAULTS + 1):
        rows.append(
            row(f"w/{index}", None, 1, suite=suites[0], status="wrong", reason=f"no {index}")
        )
        rows.append(replace(rows[-1], impl=f"u/{index}", status="unsupported"))
    rows += [row("v/x", 9, 9, env=f"lib-{version}", suite="conditions") for version in range(9)]
    workers = [replace(PROCESS, process=str(n), env=f"lib-{n}") for n in range(9)]
    report = open_report([write(tmp_path, rows, workers, models=[MODEL])], [])
    files = markdown_files(report.title, outline(report))

    summary = files.pop("report.md")
    assert 120 < len(summary.partition("## What to use")[2].splitlines()) < 200
    assert summary.count(" is wrong in ") == MOST_FAULTS
    assert "have one row, though their leader changes" in summary
    assert set(re.findall(r"\]\((pages/[^)]*)\)", summary)) == files.keys()
    assert all(re.fullmatch(r"pages/[\w-]+\.md", name) for name in files)
    assert len(files) == len(suites) + 4
    assert files["pages/conditions.md"].count("| wrong |") == MOST_FAULTS + 1
