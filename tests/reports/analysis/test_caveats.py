"""How a report shows a caveat and a wrong result."""

import csv
from dataclasses import replace

import pytest

from narrowbench.harness.records.reasons import Reason
from narrowbench.matrix.commands.report import open_report
from narrowbench.matrix.commands.run import exit_status
from narrowbench.reports.output.render import render
from tests.support import strict_json
from tests.support.stored import markdown_of, row, tables, write

IMPL, CAVEAT = "flashinfer/blockscale", "flashinfer-slice"


def wrong(impl="a/x", **changes):
    cause = Reason.of("changed-inputs", unproven_on="9.0", replay="a command")
    return row(impl, None, **changes).ended("wrong", cause)


def test_a_kernel_with_a_caveat_is_ranked_and_marked_in_every_format(tmp_path):
    rows = [row(IMPL, 10, library="flashinfer 0.7.8", caveats=[CAVEAT]), row("b/y", 20)]
    report = open_report([write(tmp_path, rows)], [])
    text = render(report, "summary")
    assert "2 cells: 2 ok (1 with a caveat)." in text
    assert "10.0★⚠" in text
    (line,) = (line for line in text.splitlines() if line.startswith("- ⚠"))
    assert "misreads activations that are a slice" in line
    assert "strided" in line
    assert IMPL in tables(render(report, "md"))["Use"][0][0]["Use"]
    exported = list(csv.DictReader(render(report, "csv").splitlines()))
    assert [line["caveat_names"] for line in exported] == [CAVEAT, ""]
    assert ["slice" in line["caveat"] for line in exported] == [True, False]
    assert "slice" in strict_json(render(report, "best"))[0]["best"]["caveat"]


@pytest.mark.parametrize(("version", "is_gone"), [("0.7.8", False), ("0.9.0", True)])
def test_a_report_says_when_a_newer_release_has_lost_a_caveat(tmp_path, version, is_gone):
    passed = row(IMPL, 10, library=f"flashinfer {version}", caveats_passed=[CAVEAT], check_seed=1)
    text = markdown_of(write(tmp_path, [passed]))
    assert (f"Gone in flashinfer {version}, for {IMPL}" in text, "- ⚠" in text) == (is_gone, False)


def test_a_caveat_of_a_later_release_keeps_its_mark(tmp_path):
    text = markdown_of(write(tmp_path, [row("a/x", 10, caveats=["unheard-of"])]))
    assert "has the caveat unheard-of" in text


def test_only_news_fails_a_run():
    known = row(IMPL, 10, caveats=[CAVEAT])
    assert (exit_status([known]), exit_status([known, wrong()])) == (0, 1)


def test_a_report_says_what_a_readers_own_server_would_need(tmp_path):
    rows = [row("vllm/marlin", 9, needs_compat=True), row("vllm/default", 9, lacked_kernel="Trt")]
    text = render(open_report([write(tmp_path, rows)], []), "summary")
    assert "vllm/marlin (fp8-gemm) ran with NVIDIA's forward-compatibility libraries" in text
    assert "vllm/default (fp8-gemm) is the engine's next choice" in text


def test_a_fault_takes_one_line_with_its_doubt_and_the_pages_have_its_replay(tmp_path):
    report = open_report([write(tmp_path, [wrong(m=1), wrong(m=2)])], [])
    (line,) = (line for line in render(report, "summary").splitlines() if "is wrong" in line)
    assert line == (
        "- a/x in env-1 is wrong in 2 fp8-gemm cases: the kernel changed its inputs. This adapter "
        "is not yet proven on compute capability 9.0, so the fault may be narrowbench's."
    )
    assert "To replay: a command" in render(report, "md")
    assert strict_json(render(report, "json"))["rows"][0]["reason_code"] == "changed-inputs"


def test_a_kernel_that_was_wrong_here_is_not_said_never_to_have_run(tmp_path):
    text = markdown_of(write(tmp_path, [wrong(evidence="contract")]))
    (line,) = tables(text)["Implementations"][0]
    assert line["Evidence"] == "run on this hardware, but never right"


def test_a_crowded_list_has_first_what_only_the_host_kept_from_running(tmp_path):
    def unsupported(impl, cause, m=64):
        return row(impl, None, m).ended("unsupported", cause)

    rows = [unsupported("a/marlin", Reason("old-driver"))]
    causes = [Reason.of("unsupported", message=f"needs {n}") for n in range(8)]
    rows += [unsupported(f"a/{n}", cause, m) for n, cause in enumerate(causes) for m in (1, 2)]
    (listed,) = tables(markdown_of(write(tmp_path, rows)))["Unsupported"]
    assert [line["Implementation"] for line in listed] == [
        "a/marlin",
        *(f"a/{n}" for n in range(7)),
    ]


def test_the_page_says_how_many_warnings_are_not_under_its_chart(tmp_path):
    rows = [replace(wrong(), impl=f"a/{n}") for n in range(5)] + [row("b/y", 9)]
    page = render(open_report([write(tmp_path, rows)], []), "html")
    assert (page.count("Warning.</strong>"), "The summary below has 2 more." in page) == (3, True)


def test_a_time_from_before_the_probes_has_the_mark_of_its_caveat(tmp_path):
    unprobed = row("vllm/cutlass", 10, library="vllm 0.26.0", check_seed=None)
    text = render(open_report([write(tmp_path, [unprobed])], []), "summary")
    assert "⚠ vllm/cutlass (fp8-gemm): it misreads" in text


def test_a_known_fault_has_no_time_and_is_named_but_fails_no_run(tmp_path):
    cause = Reason.of("changed-inputs", known_fault="sees too little", script="short_window.py")
    rows = [row("a/x", None).ended("wrong", cause), row("b/y", 20)]
    text = render(open_report([write(tmp_path, rows)], []), "summary")
    (line,) = (line for line in text.splitlines() if "a/x in" in line)
    assert line.count("That is a known fault: it sees too little.") == 1
    assert exit_status(rows) == 0
