"""What a report concludes: winners, crossovers, sums over a model, and views across runs."""

import json
import re
from dataclasses import replace

import pytest

import narrowbench
from narrowbench.harness.records.results import PlannedModel, Weight
from narrowbench.matrix import cli
from narrowbench.reports.results import load
from tests.support.stored import markdown_of, rounds, row, tables, write


def bf16(time_us, m, n=4096, **changes):
    case = {"m": m, "n": n, "k": 4096}
    return row("torch/bf16", time_us, m, op="bf16-gemm", role="yardstick", case=case, **changes)


def on_weight(impl, time_us, m, n, **changes):
    return row(impl, time_us, m, case={"m": m, "n": n, "k": 4096, "scales": "float32"}, **changes)


def lines(text, title):
    return [list(line.values()) for line in tables(text)[title][0]]


def test_winners_by_range_of_m_with_their_leads_and_crossovers(tmp_path):
    times = {1: (10, 20, 40), 16: (10, 80, 40), 128: (30, 20, 40), 2048: (300, 200, 100)}
    rows = [
        item
        for m, (a, b, wide) in times.items()
        for item in (row("a/x", a, m), row("b/y", b, m), bf16(wide, m))
    ]
    text = markdown_of(write(tmp_path, rows[::-1]))
    assert lines(text, "Fastest kernels") == [
        ["fp8-gemm", "M = 1 to 16", "a/x", "2/2", "4.00x", "b/y", "4.00x"],
        ["", "M = 128", "b/y", "1/1", "1.50x", "a/x", "2.00x"],
        ["", "M = 2048", "b/y", "1/1", "1.50x", "a/x", "0.50x"],
    ]
    assert re.findall("- fp8-gemm: (between.*)", text) == [
        "between M = 16 and 128, b/y overtakes a/x.",
        "between M = 128 and 2048, BF16 overtakes b/y.",
    ]


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ([100], [103], "a/x = b/y"),
        ([100], [105], "a/x"),
        ([100, 100.1, 99.9], [102, 102.1, 101.9], "a/x"),
        ([100, 110, 90], [106, 116, 96], "a/x = b/y"),
    ],
)
def test_a_finding_claims_no_lead_inside_the_noise(tmp_path, first, second, named):
    text = markdown_of(write(tmp_path, [*rounds("a/x", first), *rounds("b/y", second)]))
    assert lines(text, "Fastest kernels")[0][2] == named


def test_no_kernel_leads_by_skipping_a_shape_or_by_being_wrong(tmp_path):
    rows = [on_weight("a/all", 20, 8, n) for n in (1, 2)] + [on_weight("b/some", 10, 8, 1)]
    rows += [on_weight("c/bad", 1, 8, 1, status="wrong", reason="its sums are off")]
    text = markdown_of(write(tmp_path, rows))
    assert lines(text, "Fastest kernels")[0][2:] == ["a/all", "1/2", "0.50x", "b/some"]
    assert "did not run every shape" in text
    assert text.index("its sums are off") < text.index("Fastest kernels")


MODEL = PlannedModel(
    name="net", tp_size=2, layers=10, weights=[Weight(name=str(n), n=n, k=4096) for n in (1, 2)]
)


def quantiser(time_us, m, env):
    case = {"m": m, "k": 4096}
    return row("q/cast", time_us, op="fp8-quant", suite="fp8-quant", case=case, env=env, flops=0)


@pytest.mark.parametrize(
    ("power", "advice"), [("burst", "--power sustained"), ("sustained", "sustained figures")]
)
def test_a_models_layers_are_summed_with_the_casts_of_their_own_environment(
    tmp_path, power, advice
):
    times = {"a/x": (100, 400), "a/y": (300, 200), "b/z": (50, 250)}
    rows = [
        on_weight(impl, time, 512, n, env=f"{impl[0]}-1")
        for impl, both in times.items()
        for n, time in zip((1, 2), both, strict=True)
    ]
    rows += [bf16(400, 512, 1), bf16(800, 512, 2), quantiser(50, 512, "a-1"), bf16(1, 7, 1)]
    text = markdown_of(write(tmp_path, [replace(r, power=power) for r in rows], models=[MODEL]))
    assert tables(text)["net, TP 2: fp8-gemm"][0] == [
        {
            "M": "512",
            "BF16": "12.0",
            "a/x": "6.00 (2.00x)",
            "a/y": "6.00 (2.00x)",
            "b/z": "3.00° (4.00x)",
            "Best mix in a-1": "4.00 (3.00x)",
        }
    ]
    assert "° No such cast was measured" in text
    assert advice in text


def test_a_model_whose_weights_were_not_run_is_refused(tmp_path, capsys):
    assert cli.main(["report", str(write(tmp_path, [row("a/x", 1)])), "--models", "8B"]) == 2
    assert "Instruct's weight 6144x4096 (N x K) at TP 1" in capsys.readouterr().err


def test_the_best_choice_for_each_shape_is_exported(tmp_path, capsys):
    rows = [*rounds("a/x", [10, 11, 9]), *rounds("a/y", [30, 31, 29]), bf16(1, 64)]
    rows += [*rounds("b/z", [10.5, 11, 9], env="env-2"), row("c/w", 1, status="wrong", reason="no")]
    assert cli.main(["report", str(write(tmp_path, rows)), "--format=best"]) == 0
    (choice,) = json.loads(capsys.readouterr().out)
    first = {"impl": "a/x", "env": "env-1", "time_us": 10}
    second = {"impl": "b/z", "env": "env-2", "time_us": 10.5}
    assert (choice["best"], choice["tied"]) == (first, [second])
    assert choice["by_env"] == {"env-1": first, "env-2": second}
    assert (choice["gpu"], choice["timer"], choice["m"]) == ("Test GPU", "trace", 64)


def test_versions_are_compared_in_their_order(tmp_path):
    times = {"lib-0.10": (5, 40), "lib-0.9": (20, 20), "other-1": (1, 1)}
    rows = [row("a/x", both[m - 1], m, env=env) for env, both in times.items() for m in (1, 2)]
    assert lines(markdown_of(write(tmp_path, rows)), "Across versions") == [
        [
            "fp8-gemm",
            "a/x",
            "lib-0.9",
            "lib-0.10",
            "1.41x (2)",
            "0.50x at 2x4096x4096",
            "4.00x at 1x4096x4096",
        ]
    ]


def test_gpus_are_compared_on_the_same_inputs_and_no_repeat_is_averaged(tmp_path):
    folders = [
        write(tmp_path / "1", [row("a/x", 40, 1), row("a/x", 7, 2)], run="1", gpu="A"),
        write(
            tmp_path / "2",
            [row("a/x", 99, 1), row("a/x", 7, 2, input_digest="x")],
            run="2",
            gpu="B",
        ),
        write(tmp_path / "3", [row("a/x", 20, 1)], run="3", gpu="B"),
        write(tmp_path / "4", [row("a/x", 1, 1, cache="warm")], run="4", gpu="B"),
    ]
    text = markdown_of(*folders)
    assert [line[3:] for line in lines(text, "Across GPUs")] == [
        ["1", "40.0 µs (1.00x)", "20.0 µs (2.00x)"]
    ]
    assert "1 cell was measured again in a later run" in text


def test_differing_inputs_are_named(tmp_path):
    text = markdown_of(write(tmp_path, [row("a/x", 10), row("b/y", 1, input_digest="other")]))
    assert "Rows that differ in input_digest are not compared, in 1 case." in text
    assert "Lead" not in tables(text)["Fastest kernels"][0][0]


def test_results_load_into_a_frame(tmp_path):
    frame = narrowbench.load_frame(str(write(tmp_path, rounds("a/x", [10, 12]))))
    (cell,) = frame.to_dict("records")
    assert (cell["impl"], cell["m"], cell["time_us"], cell["rounds"]) == ("a/x", 64, 11, 2)
    assert cell["samples_us"] == [[5, 10, 100], [6, 12, 120]]
    with pytest.raises(ValueError, match="does not exist"):
        narrowbench.load_frame(tmp_path / "absent")


def test_abridging_a_large_run_changes_no_figure(tmp_path, monkeypatch, capsys):
    write(tmp_path, [*rounds("a/x", [10, 12, 11]), row("b/y", None, status="error", reason="no")])
    texts = []
    for size in (10**6, 1):
        monkeypatch.setattr(load, "_ABRIDGED_FROM", size)
        assert cli.main(["report", str(tmp_path), "--format=csv"]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1]
