"""What a run with several versions of a vendor says about each upgrade."""

import pytest

from narrowbench.harness.records.results import Activity
from narrowbench.matrix.commands.report import open_report
from narrowbench.matrix.commands.run import conclude
from narrowbench.matrix.execution.execute import RunOutcome
from narrowbench.reports.analysis.versions import version_key
from narrowbench.reports.compare.dispatch import kernel_family
from narrowbench.reports.compare.trends import trends
from narrowbench.reports.compare.upgrades import histories
from narrowbench.reports.output.render import rendered_files
from narrowbench.reports.tables.upgrades import verdict
from tests.support.stored import markdown_of, rounds, row, tables, write

OLD, NEW, NEWEST = "lib-0.9.0", "lib-0.10.0", "lib-0.11.0"


def timed(env, impl, time, m=64, **changes):
    return rounds(impl, [time * 0.999, time, time * 1.001], m, env=env, **changes)


def failing(env, impl, status, m=64):
    return rounds(impl, [None] * 3, m, env=env, status=status, reason=f"it is {status}")


def default(env, time, m, backend, kernel):
    trace = [Activity(name=kernel, start_us=0, end_us=time)]
    return timed(env, "lib/default", time, m, notes=[f"dispatched to {backend}"], kernels=trace)


def histories_of(*folders):
    return list(histories(open_report(list(folders), [])))


def test_each_kind_of_change_is_named_with_its_size(tmp_path):
    rows = [r for name in ("a", "b", "c", "d", "e", "f") for r in timed(OLD, f"lib/{name}", 100)]
    rows += timed(NEW, "lib/a", 125) + timed(NEW, "lib/b", 80) + timed(NEW, "lib/c", 101)
    rows += failing(NEW, "lib/d", "wrong") + failing(NEW, "lib/e", "error")
    rows += failing(NEW, "lib/f", "unsupported")
    rows += failing(OLD, "lib/g", "unsupported") + timed(NEW, "lib/g", 50)
    report = markdown_of(write(tmp_path, rows))

    (table,) = tables(report)[f"What changed, {OLD} to {NEW}"]
    assert [(line["Change"], line["Implementation"], line["Time"]) for line in table] == [
        ("now wrong", "lib/d", "-"),
        ("now failing", "lib/e", "-"),
        ("no longer supported", "lib/f", "-"),
        ("slower", "lib/a", "+25.0%"),
        ("faster", "lib/b", "-20.0%"),
        ("newly supported", "lib/g", "-"),
    ]
    assert f"{OLD} to {NEW}: wrong results from lib/d. Of 7 cells" in report


def test_the_default_kernel_changes_with_its_name_and_not_with_its_tile(tmp_path, capsys):
    rows = []
    for m in (1, 16):
        rows += default(OLD, 100, m, "Cutlass", "void gemm<64>(P)")
        rows += default(NEW, 50, m, "DeepGemm", "void deep::fp8<1>(P)")
    rows += default(OLD, 100, 64, "Cutlass", "void gemm<64>(P)")
    rows += default(NEW, 100, 64, "Cutlass", "void gemm<128>(P)")
    assert conclude(RunOutcome(write(tmp_path, rows), interrupted=False), []) == 0

    (table,) = tables(markdown_of(tmp_path))[f"The default kernel, {OLD} to {NEW}"]
    assert [list(line.values())[1:] for line in table] == [
        ["2, with M = 1, 16", "Cutlass: gemm", "DeepGemm: deep::fp8", "-50.0%"]
    ]
    said = " ".join(capsys.readouterr().err.split())
    assert "nothing got worse" in said
    assert "default: -37.0% for fp8-gemm. Its kernel changed in 2 of 3 cells." in said


def test_one_round_is_no_clean_bill(tmp_path):
    rows = [row("lib/a", 100, env=OLD), row("lib/a", 101, env=NEW)]
    ((step,),) = (history.steps for history in histories_of(write(tmp_path, rows)))
    assert "too little data to say" in verdict(step)


def test_versions_are_compared_only_within_a_run(tmp_path):
    apart = [write(tmp_path / e, timed(e, "lib/a", 100), run=e) for e in (OLD, NEW)]
    assert histories_of(*apart) == []
    together = write(tmp_path / "both", timed(OLD, "lib/a", 10) + timed(NEW, "lib/a", 20))
    (history,) = histories_of(*apart, together)
    assert [cell.ratio for cell in history.steps[0].cells["slower"]] == [pytest.approx(2)]


def test_three_versions_get_a_plot_over_the_cases_that_all_ran(tmp_path):
    rows = timed(OLD, "lib/a", 100) + timed(OLD, "lib/a", 1000, 128)
    rows += timed(NEW, "lib/a", 80) + timed(NEW, "lib/a", 10, 128)
    two = write(tmp_path / "two", rows)
    rows += timed(NEWEST, "lib/a", 120) + failing(NEWEST, "lib/a", "wrong", 128)
    three = write(tmp_path / "three", rows)

    (trend,) = trends(histories_of(three)[0])
    assert (trend.ratios, trend.failing) == (pytest.approx({0: 1, 1: 0.8, 2: 1.2}), {2})
    assert "Across versions: lib" not in markdown_of(two)
    files = dict(rendered_files(open_report([three], []), ["md"]))
    assert "(../plots/versions-1.svg)" in files["pages/versions-and-gpus.md"]
    assert all(text in files["plots/versions-1.svg"] for text in ("0.10.0", "wrong or failing"))


def test_versions_are_in_the_order_of_their_release():
    names = ["0.9", "0.10rc1", "0.10", "0.10+mine", "0.10.post1", "nightly"]
    envs = [f"a-lib-{name}" for name in names]
    assert sorted(envs[3:] + envs[:3][::-1], key=lambda env: version_key(env, "a-lib")) == envs


def test_a_cutlass_kernel_is_named_by_its_first_argument():
    assert kernel_family("void cutlass::device_kernel<vllm::sm90<A, B>>(P)") == "vllm::sm90"


def test_a_wrong_kernel_that_the_new_release_dropped_is_named(tmp_path):
    rows = timed(OLD, "lib/a", 100) + timed(NEW, "lib/a", 100)
    rows += failing(OLD, "lib/b", "wrong") + failing(NEW, "lib/b", "unsupported")
    assert "Wrong before, and no longer supported: lib/b." in markdown_of(write(tmp_path, rows))
