"""Where each engine has its own BF16 layer, a speedup is over the fastest of them."""

import pytest

from narrowbench.matrix.commands.report import open_report
from narrowbench.reports.output.page.charts import works
from narrowbench.reports.plots.points import speeds, winner_map
from tests.support.stored import markdown_of, row, tables, write

GPT_OSS = {"n": 2880, "k": 2880, "experts": 32, "top_k": 4, "activation": "gpt-oss"}
# By M: the contender's time, and the two yardsticks'. Each of those is the faster once.
TIMES = {1: (50, 100, 400), 4096: (2000, 4000, 1000)}


@pytest.fixture
def folder(tmp_path):
    rows = []
    for m, (own, *others) in TIMES.items():
        case = {"m": m} | GPT_OSS
        rows.append(row("a/fp4", own, m, suite="moe", op="moe", case=case | {"format": "mxfp4"}))
        rows += [
            row(impl, time_us, m, suite="moe", op="bf16-moe", role="yardstick", case=case)
            for impl, time_us in zip(("a/bf16", "b/bf16"), others, strict=True)
        ]
    return write(tmp_path, rows)


def test_findings_take_the_fastest_on_each_shape(folder):
    text = markdown_of(folder)
    assert [(line["Use"], line["vs BF16"]) for line in tables(text)["Use"][0]] == [
        ("a/fp4 (no rival)", "2.00x"),
        ("BF16, or to save memory a/fp4", "0.50x"),
    ]
    assert "BF16 is the fastest BF16 kernel on each shape." in text


def test_a_built_in_model_is_found_by_its_experts_and_summed_against_the_fastest(folder):
    title = "openai/gpt-oss-20b, TP 1: moe"
    sums = {name: own for name, own in tables(markdown_of(folder)).items() if ", TP " in name}
    assert list(sums) == [title]
    # It has 24 blocks.
    assert [(line["BF16"], line["a/fp4"]) for line in sums[title][0]] == [
        ("2.40", "1.20 (2.00x)"),
        ("24.0", "48.0 (0.50x)"),
    ]


def test_plots_and_the_page_take_the_fastest(folder):
    report = open_report([folder], [])
    (section,) = report.sections
    (tiles,) = winner_map(section).values()
    assert [winner.loses_to for winner in tiles.values()] == [None, "BF16"]
    curves = {curve.name: curve.values for curve in speeds(section, "a/fp4").curves}
    assert curves["BF16"] == {1: [0.5], 4096: [2]}
    remarks = {view["m"]: view["remark"] for view in works(report)[0]["views"] if view["model"]}
    assert remarks == {"1": "That is 2.00x as fast as BF16.", "4096": "But BF16 is 2.00x as fast."}
