"""How a report words a wrong result."""

from dataclasses import replace

from narrowbench.matrix.commands.report import open_report
from narrowbench.reports.output.render import render
from narrowbench.reports.tables.known_faults import SCRIPT_FOLDER, SCRIPTS, meaning
from tests.support import ROOT
from tests.support.stored import markdown_of, row, tables, write

DOUBT = "This adapter is not yet proven on hardware, so the fault may be narrowbench's."
SCRIPT = "examples/vendor_faults/strided_rows.py shows it without narrowbench."


def wrong(**changes):
    fault = {"library": "vllm 0.26.0", "probe": "strided-rows", "status": "wrong"}
    reason = f"row 1 is nan. {DOUBT} To replay: a command"
    return row("vllm/cutlass", None, reason=reason, **fault | changes)


def test_a_script_ends_the_doubt_only_for_its_release_and_probe(tmp_path):
    text = markdown_of(write(tmp_path / "same", [wrong()]))
    assert f"row 1 is nan. {SCRIPT} To replay: a command" in text
    assert DOUBT not in text
    assert "no time. It is right on contiguous activations, but misreads a slice" in text
    for name, value in (("library", "vllm 0.27.0"), ("probe", "long-sums")):
        text = markdown_of(write(tmp_path / name, [wrong(**{name: value})]))
        assert (DOUBT in text, SCRIPT in text, "It is right" in text) == (True, False, False)


def test_each_kernel_that_passed_only_the_older_check_is_named(tmp_path):
    libraries = {
        "vllm/cutlass": "vllm 0.26.0",
        "sglang/cutlass": "sgl_kernel 0.4.4",
        "flashinfer/blockscale": "flashinfer 0.6.12",
        "vllm/triton": "vllm 0.26.0",
    }
    rows = [row(impl, 10, library=library) for impl, library in libraries.items()]
    assert (
        "calls these wrong: vllm/cutlass (vllm 0.26.0), sglang/cutlass (sgl_kernel 0.4.4), "
        "flashinfer/blockscale (flashinfer 0.6.12). "
    ) in markdown_of(write(tmp_path, rows))


def test_each_script_exists_and_is_in_the_manual():
    manual = (ROOT / "docs/check.md").read_text()
    for key, script in SCRIPTS.items():
        assert (ROOT / SCRIPT_FOLDER / script).is_file()
        assert script in manual
        assert meaning(
            dict(zip(("op", "impl", "library", "probe"), key, strict=True), status="wrong")
        )


def test_an_alarm_names_the_operation_and_the_formats_that_were_wrong(tmp_path):
    def w8a8(format):
        case = {"m": 64, "n": 4096, "k": 4096, "format": format}
        return {"suite": "w8a8-gemm", "op": "w8a8-gemm", "case": case}

    rows = [wrong(), wrong(**w8a8("int8-channel")), row("vllm/cutlass", 9, **w8a8("fp8-tensor"))]
    text = markdown_of(write(tmp_path / "run", rows))
    assert "wrong results in 1 of its fp8-gemm cases, which" in text
    assert "wrong results in 1 of its w8a8-gemm cases (int8-channel), which" in text


def test_a_kernel_that_was_wrong_here_is_not_said_never_to_have_run(tmp_path):
    (line,) = tables(markdown_of(write(tmp_path, [wrong(evidence="contract")])))["Implementations"][
        0
    ]
    assert line["Evidence"] == "run on this hardware, but never right"


def test_a_crowded_summary_lists_first_what_only_the_host_kept_from_running(tmp_path):
    def unsupported(impl, reason, m=64):
        return row(impl, None, m, status="unsupported", reason=reason)

    rows = [wrong(), unsupported("a/marlin", "needs a newer driver: the wheel has only PTX")]
    rows += [unsupported(f"a/{n}", f"needs GPU {n}", m) for n in range(8) for m in (1, 2)]
    (listed,) = tables(markdown_of(write(tmp_path, rows)))["Not measured"]
    assert [line["Implementation"] for line in listed] == [
        "a/marlin",
        *(f"a/{n}" for n in range(7)),
    ]


def test_the_page_says_how_many_warnings_are_not_under_its_chart(tmp_path):
    rows = [replace(wrong(), impl=f"a/{n}") for n in range(5)]
    page = render(open_report([write(tmp_path, rows)], []), "html")
    assert (page.count("Warning.</strong>"), "The summary below has 2 more." in page) == (3, True)
