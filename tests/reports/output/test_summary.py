"""The summary, which is pasted as it is."""

import pytest

from narrowbench.harness.records.reasons import Reason
from narrowbench.matrix import cli
from tests.reports.analysis.test_findings import bf16
from tests.support import ROOT
from tests.support.stored import rounds, row, tables, write


@pytest.fixture
def summary(capsys):
    def run(*arguments):
        assert cli.main(["report", *map(str, arguments), "--format=summary"]) == 0
        return capsys.readouterr().out

    return run


def test_a_suite_gets_its_times_and_its_errors_and_the_faults_come_after(tmp_path, summary):
    rows = [*rounds("a/x", [10] * 3), *rounds("b/y", [20] * 3, kernel_error=0.004), bf16(40, 64)]
    rows += [row("c/z", None).ended("wrong", Reason("changed-inputs")), row("torch/emulated", 1)]
    text = summary(write(tmp_path, rows))
    (times,), (errors,) = (tables(text)[f"fp8-gemm: {x}"] for x in ("time in µs", "error in %"))
    shape = {"M": "64", "N": "4096", "K": "4096"}
    kernels = {"a/x": "10.0★", "b/y": "20.0", "c/z": "wrong"}
    assert times == [shape | kernels | {"BF16": "40.0", "Best vs BF16": "4.00x"}]
    assert errors == [{"Quantising": "3.70", "a/x": "0.166", "b/y": "0.400", "c/z": "wrong"}]
    assert text.index("error in %") < text.index("- c/z in env-1 is wrong")


def test_kernels_for_other_gpus_take_one_line_and_are_not_counted(tmp_path, summary):
    cause = Reason.of("other-gpu", needed="10.0 or later", found="9.0")
    rows = [row(f"b/{n}", None, m).ended("unsupported", cause) for n in (1, 2) for m in (1, 64)]
    text = summary(write(tmp_path, [row("a/x", 10), *rows]))
    assert "1 cell: 1 ok." in text
    assert "- Not counted: 2 kernels that need another GPU, in fp8-gemm." in text
    assert "b/1" not in text


def test_each_mode_of_a_cast_has_its_own_errors(tmp_path, summary):
    def cast(impl, mode, **errors):
        case = {"m": 64, "k": 128, "mode": mode}
        return row(impl, 9, op="mx-cast", suite="mx-cast", case=case, **errors)

    rows = [cast("a/x", "dim0_mxfp4_floor", format_error=0.115), cast("b/y", "dim0_mxfp8_floor")]
    (errors,) = tables(summary(write(tmp_path, rows)))["mx-cast: error in %"]
    assert [list(line.values()) for line in errors] == [
        ["dim0_mxfp4_floor", "11.5", "0.166", "-"],
        ["dim0_mxfp8_floor", "3.70", "-", "0.166"],
    ]


def test_other_work_than_the_suites_is_named_and_so_is_an_untuned_kernel(tmp_path, summary):
    work = {"op": "nvfp4-w4a16-gemm", "suite": "nvfp4-gemm", "case": {"m": 1, "n": 64, "k": 64}}
    text = summary(write(tmp_path, [row("a/x", 9, tuned=False, **work)]))
    ((line,),) = tables(text)["nvfp4-gemm: time in µs"]
    assert (line["Variant"], line["a/x"]) == ("nvfp4-w4a16-gemm", "9.00†")
    assert ("† marks" in text, "⚠" in text) == (True, False)


def test_a_run_with_only_ceilings_does_not_look_like_a_success(tmp_path, summary):
    ceiling = row("torch/copy", 9, op="copy", role="ceiling", case={"m": 64, "k": 64})
    text = summary(write(tmp_path, [ceiling]))
    assert ("0 cells." in text, "No kernel has a time." in text) == (True, True)


def test_the_report_opens_with_it(tmp_path, summary):
    text = summary(write(tmp_path, [row("a/x", 10), row("b/y", 20)]))
    assert cli.main(["report", str(tmp_path), "--out", str(tmp_path / "out")]) == 0
    assert (tmp_path / "out/report.md").read_text().startswith(text)


def test_it_can_be_narrowed_to_some_kernels(tmp_path, summary):
    text = summary(write(tmp_path, [row("a/x", 10), row("b/y", 20)]), "--impl=b/*")
    assert ("a/x" in text, "b/y" in text) == (False, True)


@pytest.mark.parametrize("gpu", ["h100", "h200"])
def test_a_published_suite_fits_80_lines_and_leans_on_no_other_file(summary, gpu):
    text = summary(ROOT / "reports/published" / gpu, "--suite=fp8-gemm")
    assert len(text.splitlines()) <= 80
    assert "](" not in text


def test_a_variant_at_its_default_is_named_beside_another(tmp_path, summary):
    case = {"m": 64, "n": 4096, "k": 4096, "group_size": 128, "dtype": "bf16"}
    rows = [
        row("a/x", time, suite="int4-gemm", op="int4-gemm", case=case | own)
        for time, own in ((10, {}), (20, {"scheme": "awq"}))
    ]
    (times,) = tables(summary(write(tmp_path, rows)))["int4-gemm: time in µs"]
    assert [line["Variant"] for line in times] == ["scheme=symmetric", "scheme=awq"]


def test_a_users_kernel_that_takes_no_case_is_named_with_its_reason(tmp_path, summary):
    cause = Reason.of("unsupported", message="needs to name the argument dtype")
    rows = [row(impl, None).ended("unsupported", cause) for impl in ("mine/x", "env/y")]
    text = summary(write(tmp_path, [row("env/x", 10), *rows], user_files={"k.py": "0" * 64}))
    assert "mine/x is unsupported: needs to name the argument dtype" in text
    assert "env/y is unsupported" not in text
    # With no time to show, every refusal is news.
    assert "env/y is unsupported" in summary(write(tmp_path / "none", rows))


def test_a_suites_summary_says_nothing_of_other_suites(summary):
    text = summary(ROOT / "reports/published/h100", "--suite=int4-gemm")
    assert ("--slow" in text, "nvfp4" in text) == (False, False)


def test_the_summary_of_experts_explains_its_axes_yardstick_and_errors(summary):
    text = summary(ROOT / "reports/published/h100", "--suite=moe")
    for words in ("Left out of moe", "M is tokens", "sglang/triton and vllm/triton", "4 to 5% off"):
        assert words in text
    (times,) = tables(text, plain=False)["moe: time in µs"]
    assert times[0]["BF16"] == "36.7⌛"
