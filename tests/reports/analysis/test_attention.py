"""A model's attention in a report: its sums, its planning, and the plot of cache formats."""

from dataclasses import replace

import pytest

from narrowbench.matrix.catalog.models import lookup
from narrowbench.matrix.commands.report import open_report
from narrowbench.reports.analysis.cache_formats import format_costs
from narrowbench.reports.output.render import render
from narrowbench.reports.plots import leading_plot, plots_of
from tests.support.stored import markdown_of, row, tables, write

GPT_OSS = {"heads": 64, "kv_heads": 8, "head_dim": 64, "sinks": "yes", "inputs": "gaussian"}


def attention(impl, time_us, kv_format="bf16", context=8192, changes=None, **fields):
    case = {"m": 16, "q": 1, "context": context, **GPT_OSS, "kv_format": kv_format, **fields}
    errors = {"kernel_error": 0.03, "format_error": 0.04} if kv_format == "fp8" else {}
    own = {"format_error": 0.0} | errors | (changes or {})
    return replace(row(impl, time_us, **own), suite="attention", op="attention", case=case)


ROWS = [
    attention("lib/a", 100, changes={"plan_us": 250.0}),
    attention("lib/a", 30, window=128),
    attention("lib/b", 110),
    attention("lib/b", 10, window=128),
    attention("lib/a", 60, "fp8"),
    attention("lib/a", 20, "fp8", window=128),
    attention("lib/b", 40, "fp8"),  # It has no window layer in FP8.
    attention("lib/a", 15, context=1024),
]


def test_one_backend_runs_every_layer_of_a_sum(tmp_path):
    models = lookup.planned(["gpt-oss-20b"], [1], [])
    found = tables(markdown_of(write(tmp_path, ROWS, models=models)))
    (table,) = found["openai/gpt-oss-20b, TP 1: attention on Test GPU"]
    step = {"Sequences": "16", "New tokens": "1", "Context": "8192"}
    # Twelve blocks have a window, and twelve have none.
    sums = {"kv_format=bf16 in env-1": "1.44 (lib/b)", "kv_format=fp8 in env-1": "0.960 (lib/a)"}
    assert table == [step | sums]


def test_the_other_layers_are_added_where_all_were_measured(tmp_path):
    (model,) = lookup.planned(["gpt-oss-20b"], [1], [])
    weight = replace(model.weights[0], n=4096, k=4096, format="bf16", case={})
    rows = [*ROWS, row("lib/gemm", 50, m=16)]
    found = tables(markdown_of(write(tmp_path, rows, models=[replace(model, weights=[weight])])))
    ((line,),) = found["openai/gpt-oss-20b, TP 1: attention on Test GPU"]
    assert line["kv_format=bf16 in env-1"] == "1.44 (lib/b); all layers 2.64°"


def test_the_summary_never_takes_a_window_or_sinks_for_the_usual(tmp_path):
    plain = attention("lib/a", 70)
    plain = replace(plain, case={k: v for k, v in plain.case.items() if k != "sinks"})
    text = render(open_report([write(tmp_path, [*ROWS, plain])], []), "summary")
    rows = tables(text)["attention: time in µs"][0]
    times = {(line["Variant"], line["lib/a"].rstrip("★")) for line in rows}
    assert {
        ("kv_format=bf16", "70.0"),
        ("kv_format=bf16 sinks=yes", "100"),
        ("kv_format=bf16 sinks=yes window=128", "30.0"),
    } <= times


def test_a_kernel_is_recommended_by_phase_and_context(tmp_path):
    rows = []
    for context, q, times in [(1024, 1, (10, 20)), (8192, 1, (90, 30)), (8192, 8192, (700, 900))]:
        for impl, time_us in zip(("vllm/default", "vllm/triton"), times, strict=True):
            rows.append(attention(impl, time_us, context=context, q=q))
            yardstick = {"op": "bf16-attention", "role": "yardstick"}
            rows += [replace(rows[-1], **yardstick)] * (impl == "vllm/default")
    use = tables(markdown_of(write(tmp_path, rows)))["Use"][0]
    assert {line["Cases"]: line["Use"] for line in use} == {
        "short decode, prefill": "vllm/default",
        "long decode": "vllm/triton",
    }


def test_planning_is_shown_apart(tmp_path):
    folder = write(tmp_path, ROWS)
    ((line, *_),) = tables(markdown_of(folder))["Planning (µs)"]
    assert "250" in line.values()
    assert open_report([folder], []).frame["plan_us"].dropna().tolist() == [250]


def test_the_plot_sets_each_formats_time_against_both_its_errors(tmp_path):
    report = open_report([write(tmp_path, ROWS)], [])
    full, _window = format_costs(report.sections)
    assert "context=8192" in full.shape
    assert {(x.format, x.impl): (x.time_us, x.error, x.token_bytes) for x in full.points} == {
        ("bf16", "lib/a"): (100, 0.00166, 2048),
        ("bf16", "lib/b"): (110, 0.00166, 2048),
        ("fp8", "lib/a"): (60, pytest.approx(0.05), 1024),
        ("fp8", "lib/b"): (40, pytest.approx(0.05), 1024),
    }
    (plot,) = leading_plot(report.sections, plots_of(report))
    assert plot.svg.count(">1024 B<") == plot.svg.count(">2048 B<") == 1
