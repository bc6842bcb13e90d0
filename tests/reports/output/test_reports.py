import csv
import io
from dataclasses import replace

import pytest

from narrowbench.harness.records import sketch
from narrowbench.harness.records.results import Clocks, Difference, Process
from narrowbench.matrix import cli
from tests.reports import all_pages
from tests.support import strict_json
from tests.support.stored import markdown_of, row, tables, write


@pytest.fixture
def report(capsys):
    def run(*arguments):
        assert cli.main(["report", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


def csv_rows(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def column(table, name):
    return [line[name] for line in table]


def test_rates_are_decimal_and_times_are_microseconds(tmp_path, report):
    cast_bytes = 813694976
    cast = row("b/cast", 400, op="cast", case={"m": 16384, "k": 16384}, flops=0, math_dtype=None)
    write(tmp_path, [row("a/gemm", 100, m=4096), replace(cast, bytes_moved=cast_bytes)])

    gemm, cast = csv_rows(report(tmp_path, "--format", "csv"))
    assert (float(gemm["time_us"]), round(float(gemm["tflops"]), 1)) == (100, 1374.4)
    assert round(float(cast["gb_s"]), 1) == 2034.2
    assert (cast["m"], cast["n"], cast["k"], cast["tflops"]) == ("16384", "", "16384", "")
    assert tables(report(tmp_path))["Time (µs)"][0][0]["a/gemm"] == "100"


PROCESS = Process(
    run="run",
    process="p",
    env="env-1",
    runner="existing",
    image_id=None,
    lock_digest="0012e4",
    gpu=None,
    python="3.10",
    cuda="13.0",
    nvcc=None,
    packages={"lib": "0.10"},
    lock_differences=[Difference(package="lib", locked="0.20", installed="0.10")],
)


def test_text_that_looks_like_a_number_is_not_rewritten(tmp_path, report):
    changes = {"narrowbench_version": "0.10", "narrowbench_commit": "1234e56"}
    write(tmp_path, [row("a/x", 1, kernel_error=1.2e-11)], [PROCESS], run="007", **changes)

    markdown = report(tmp_path)
    (run,), (env,) = tables(markdown)["Runs"][0], tables(markdown)["Environments"][0]
    assert (run["Run"], run["narrowbench"], run["Commit"]) == ("007", "0.10", "1234e56")
    assert (env["Lock"], env["Python"], env["CUDA"]) == ("0012e4", "3.10", "13.0")
    assert "1 of its pins differ (lib is 0.10, not 0.20)" in markdown
    exported = strict_json(report(tmp_path, "--format", "json"))
    assert exported["runs"][0].items() >= changes.items()
    assert exported["rows"][0]["kernel_error"] == 1.2e-11


def test_an_error_of_nan_is_null_and_the_cell_is_shown_as_failed(tmp_path, report):
    errors = {"kernel_error": float("nan"), "worst_row_error": float("inf")}
    write(tmp_path, [row("a/x", None, status="wrong", reason="NaN", **errors), row("b/y", 5)])

    stored = strict_json((tmp_path / "rows.jsonl").read_text().splitlines()[0])
    exported = strict_json(report(tmp_path, "--format", "json"))["rows"][0]
    for record in (stored, exported):
        assert [record[name] for name in (*errors, "status")] == [None, None, "wrong"]
    assert tables(report(tmp_path))["Time (µs)"][0][0]["a/x"] == "wrong"


def test_neither_a_wrong_kernel_nor_a_yardstick_wins(tmp_path, report):
    yardstick = row("torch/bf16", 2, op="bf16-gemm", role="yardstick", input_digest="other")
    rows = [row("a/fast", 1, status="wrong", reason="no"), row("b/x", 12), row("c/y", 10)]
    write(tmp_path, [*rows, replace(yardstick, case={"m": 64, "n": 4096, "k": 4096})])

    assert tables(report(tmp_path))["Time (µs)"][0] == [
        {
            "Shape": "64x4096x4096",
            "Winner": "c/y",
            "Lead": "1.20x",
            "Roofline": "-",
            "a/fast": "wrong",
            "b/x": "12.0",
            "c/y": "10.0",
            "torch/bf16 (yardstick)": "2.00",
        }
    ]
    assert csv_rows(report(tmp_path, "--format", "csv"))[0]["time_us"] == ""


def test_speedups_are_geometric_means_over_the_shapes_both_ran(tmp_path, report):
    refused = row("b/x", None, m=3, status="unsupported", reason="too small", input_digest=None)
    ours = [row("b/x", 5, m=1), row("b/x", 20, m=2), refused]
    write(tmp_path, [*ours, *(row("vllm/deepgemm", 10, m=m) for m in (1, 2, 3))])

    found = tables(report(tmp_path))
    assert column(found["Summary"][0], "vs vllm/deepgemm") == ["1.00x (2)", "1.00x (3)"]
    assert column(found["Summary"][0], "Wins") == ["1", "2"]
    speedups = column(found["Speedup over vllm/deepgemm"][0], "b/x")
    assert speedups == ["2.00x", "0.50x", "unsupported"]
    assert column(found["Unsupported"][0], "Reason") == ["too small"]


def test_the_baseline_can_be_chosen_by_name_and_environment(tmp_path, report):
    write(tmp_path, [row("a/x", 10), row("a/x", 40, env="env-2"), row("b/y", 20)])
    summary = tables(report(tmp_path, "--baseline", "a/x@env-2"))["Summary"][0]
    assert column(summary, "Implementation") == ["a/x@env-1", "a/x@env-2", "b/y"]
    assert column(summary, "vs a/x@env-2") == ["4.00x (1)", "1.00x (1)", "2.00x (1)"]
    assert cli.main(["report", str(tmp_path), "--baseline", "a/x@env-3"]) == 2


@pytest.mark.parametrize("change", [{"input_digest": "other"}, {"op_revision": 2}])
def test_rows_with_other_inputs_are_never_compared(tmp_path, report, change):
    write(tmp_path, [row("a/x", 10), row("b/y", 1, **change)])
    found = tables(report(tmp_path))
    assert column(found["Time (µs)"][0], "Winner") == ["a/x", "b/y"]
    assert column(found["Time (µs)"][0], "Lead") == ["-", "-"]
    assert column(found["Summary"][0], "vs a/x") == ["1.00x (1)", "-"]


@pytest.mark.parametrize("field", ["timer", "cache", "power", "gpu"])
def test_rows_from_another_method_or_gpu_get_their_own_section(tmp_path, report, field):
    in_row, in_run = ({}, {field: "other"}) if field == "gpu" else ({field: "other"}, {})
    first = write(tmp_path / "1", [row("a/x", 9)])
    second = write(tmp_path / "2", [row("b/y", 67, **in_row)], run="second", **in_run)
    markdown = report(first, second)
    assert [column(table, "Lead") for table in tables(markdown)["Time (µs)"]] == [["-"], ["-"]]
    assert f"Rows that differ in {field} are not compared" in markdown


def test_the_same_cell_in_two_runs_is_not_averaged_and_one_run_is_not_doubled(tmp_path, report):
    first = write(tmp_path / "1", [row("a/x", 10)], run="one")
    second = write(tmp_path / "2", [row("a/x", 20)], run="two")
    (line,) = tables(report(first, second, first))["Time (µs)"][0]
    assert (line["a/x (run one)"], line["a/x (run two)"]) == ("10.0", "20.0")
    assert len(csv_rows(report(first, first, "--format", "csv"))) == 1


def test_rounds_combine_and_one_wrong_round_spoils_the_cell(tmp_path, report):
    good = [row("a/x", time, round=index) for index, time in enumerate([10, 11, 30], start=1)]
    write(tmp_path, [*good, row("b/y", 1), row("b/y", None, round=2, status="wrong", reason="no")])
    found = csv_rows(report(tmp_path, "--format", "csv"))
    assert [(item["status"], item["time_us"], item["rounds"]) for item in found] == [
        ("ok", "11.0", "3"),
        ("wrong", "", "2"),
    ]


def ceiling(op, env="env-1", **changes):
    return row(f"torch/{op}", 1000, op=op, env=env, suite="ceilings", role="ceiling", **changes)


COPY = ceiling("copy", flops=0, math_dtype=None, bytes_moved=2 * 10**9)  # 2000 GB/s
BF16 = ceiling("bf16-gemm", flops=5 * 10**11, math_dtype="bf16")  # 500 TFLOPS
FP8 = ceiling("fp8-unscaled-gemm", flops=10**12)  # 1000 TFLOPS


def roofline(report, folder):
    names = "of_roofline", "ceiling", "ceiling_dtype", "ceiling_value", "ceiling_unit"
    rows = strict_json(report(folder, "--format", "json"))["rows"]
    return [[item[name] for name in names] for item in rows if item["role"] == "contender"]


def test_the_roofline_is_the_binding_ceiling_of_the_same_environment(tmp_path, report):
    small = row("a/x", 10, flops=10**9, bytes_moved=10**7)
    large = row("a/x", 100, m=4096, flops=8 * 10**10, bytes_moved=10**7)
    write(tmp_path, [COPY, BF16, FP8, small, large, replace(large, env="env-2")])
    assert roofline(report, tmp_path) == [
        [0.5, "copy", "bf16", 2000, "GB/s"],
        [0.8, "matmul", "fp8", 1000, "TFLOPS"],
        [None] * 5,
    ]


@pytest.mark.parametrize(
    ("status", "expected"),
    [("unsupported", [0.4, "matmul", "bf16", 500, "TFLOPS"]), ("error", [None] * 5)],
)
def test_bf16_stands_in_only_where_the_device_has_no_fp8(tmp_path, report, status, expected):
    absent = replace(FP8, status=status, reason="why", math_dtype=None)
    write(tmp_path, [COPY, BF16, absent, row("a/x", 100, flops=2 * 10**10)])
    assert roofline(report, tmp_path) == [expected]


@pytest.mark.parametrize(("time_us", "warned"), [(1030, False), (1200, True)])
def test_ceilings_that_disagree_are_flagged(tmp_path, report, time_us, warned):
    write(tmp_path, [BF16, replace(BF16, env="env-2", samples_us=[time_us]), row("a/x", 1)])
    assert ("20% higher in env-1 than in env-2" in report(tmp_path)) is warned


def test_untuned_and_throttled_cells_are_marked(tmp_path, report):
    capped = Clocks(sm_mhz=1200, throttle_reasons=["power cap"])
    rows = [
        row("a/x", 1, tuned=False),
        row("b/y", 2, tuned=True),
        row("c/z", 3, clocks_after=capped),
    ]
    (line,) = tables(report(write(tmp_path, rows)))["Time (µs)"][0]
    assert [line[item.impl] for item in rows] == ["1.00†", "2.00", "3.00‡"]


def test_outputs_are_compared_across_environments(tmp_path, report):
    zero, shifted = (sketch.encode([value] + [0.0] * 255) for value in (0, 0.002))
    rows = [row("a/x", 1, residual_sketch=zero), row("b/y", 1, env="2", residual_sketch=shifted)]
    (line,) = tables(report(write(tmp_path, rows)))["calc_diff against the output of a/x"][0]
    assert (line["a/x"], line["b/y"]) == ("0", "2.0e-06")


HOSTILE = "=cmd|' /C x'!A0 <img src=x> *b* _i_ `c` [l](u) ~~s~~ $m$ &amp; \\"


def test_users_text_stays_text(tmp_path, report):
    failed = row(HOSTILE, None, status="error", reason=f"{HOSTILE}\r@second\nthird")
    write(tmp_path, [failed], gpu=HOSTILE)

    (line,) = tables(report(tmp_path))["Not measured, by kernel"][0]
    assert (line["Implementation"], line["Reason"]) == (HOSTILE, f"{HOSTILE}\\r@second third")
    (exported,) = csv_rows(report(tmp_path, "--format", "csv"))
    assert exported["reason"] == f"'{HOSTILE}\\r@second\nthird"
    assert exported["impl"] == exported["gpu"] == f"'{HOSTILE}"
    assert (
        strict_json(report(tmp_path, "--format", "json"))["rows"][0]["reason"]
        == exported["reason"][1:]
    )


def test_no_formula_hides_behind_a_semicolon_and_no_name_starts_a_list_or_an_emoji(
    tmp_path, report
):
    failed = row("1. :fire: www.a.b", None, status="wrong", reason="x;=1+1")
    assert csv_rows(report(write(tmp_path, [failed]), "--format", "csv"))[0]["reason"] == "x;'=1+1"
    assert r"- 1\. \:fire: www\.a.b in env-1" in report(tmp_path)


def test_a_yardstick_alone_still_gets_a_table(tmp_path, report):
    write(tmp_path, [row("torch/bf16", 3, op="bf16-gemm", role="yardstick")])
    assert column(tables(report(tmp_path))["Time (µs)"][0], "torch/bf16") == ["3.00"]


def test_out_writes_each_format_and_nothing_to_stdout(tmp_path, report):
    write(tmp_path, [row("a/x", 1)])
    assert report(tmp_path, "--format", "csv", "--format", "md", "--out", tmp_path / "new") == ""
    in_files, whole = all_pages(tmp_path / "new"), report(tmp_path)
    assert tables(in_files, plain=False) == tables(whole)
    assert "](" in in_files
    assert "](" not in whole
    assert (
        (tmp_path / "new/report.csv")
        .read_text()
        .startswith(
            "suite,op,case,m,n,k,env,impl,status,reason,gpu,time_us,tflops,gb_s,of_roofline,"
            "kernel_error,format_error,"
        )
    )


def test_our_own_kernel_is_shown_but_wins_nothing(tmp_path, report):
    write(tmp_path, [row("narrowbench/triton", 5), row("a/slow", 20), row("b/quick", 10)])
    text = report(tmp_path)
    (line,) = tables(text)["Time (µs)"][0]
    assert (line["Winner"], line["narrowbench/triton"]) == ("b/quick", "5.00")
    assert "narrowbench/triton is this project's own kernel" in text


def test_a_note_has_one_line_however_it_combines_with_others(tmp_path):
    combined = [["untuned; slow"], ["untuned; slow", "padded"], ["padded", "untuned; slow"]]
    folder = write(tmp_path, [row("a/x", 10, m, notes=own) for m, own in enumerate(combined, 1)])
    (notes,) = tables(markdown_of(folder))["Notes"]
    assert {line["Note"]: line["Cells"] for line in notes} == {"untuned; slow": "3", "padded": "2"}
