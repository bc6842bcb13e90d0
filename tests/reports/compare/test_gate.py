"""What the gate must not pass, and must not fail: coverage, new faults, yardsticks and cards."""

import json
from dataclasses import replace

import pytest

from benchmarks import cards
from narrowbench.harness.records.results import Activity, Gpu, Process
from narrowbench.matrix import cli
from narrowbench.reports.compare import as_gate, as_reproduction, compare
from narrowbench.reports.compare.retuned import RETUNED, excuse_retuned
from narrowbench.reports.compare.sides import open_side
from narrowbench.reports.compare.verdicts import Verdict
from narrowbench.reports.results.errors import ReportError
from tests.support import ROOT
from tests.support.stored import rounds, write

STEADY = [100, 100.2, 99.9]


def cells(ms, factor=1, times=STEADY, impl="a/x", **changes):
    return [row for m in ms for row in rounds(impl, [t * factor for t in times], m, **changes)]


def odd(*arguments, **changes):
    """One further cell, beside the 20 steady ones."""
    return [*BASE, *cells([99], *arguments, **changes)]


BASE = cells(range(1, 21))


def store(folder, rows, card="one", reached=None):
    known = {"run": "", "env": "env-1", "runner": "venv", "lock_digest": "1", "python": "3.12"}
    known |= dict.fromkeys(["image_id", "cuda", "nvcc"]) | {"packages": {}, "lock_differences": []}
    process = Process(**known, process="p", gpu=Gpu(name="Test GPU", capability="9.0", card=card))
    write(folder, [replace(row, process="p") for row in rows], [process], run=folder.name)
    if reached is not None:
        lines = (folder / "rows.jsonl").read_text().splitlines(keepends=True)
        (folder / "rows.jsonl").write_text("".join(lines[: 1 + 3 * reached]))
    return str(folder)


@pytest.fixture
def gate(tmp_path, capsys):
    def run(old, new, *options, card="one", reached=(None, None)):
        sides = [store(tmp_path / "old", old, "one", reached[0])]
        sides += [store(tmp_path / "new", new, card, reached[1])]
        status = cli.main(["compare", *sides, "--format=json", *options])
        report = json.loads(capsys.readouterr().out)
        assert report["exit_status"] == status
        return status, report

    return run


@pytest.mark.parametrize(
    ("new", "options", "status", "coverage"),
    [
        (range(1, 21), ["--strict"], 0, "20 of OLD's 20 cells and 20 of NEW's 20."),
        ([1], [], 0, "1 of OLD's 20 cells and 1 of NEW's 1."),
        (range(1, 20), ["--strict"], 3, "19 of OLD's 20 cells and 19 of NEW's 19."),
        (range(1, 61), ["--strict"], 0, "20 of OLD's 20 cells and 20 of NEW's 60."),
        (range(11, 41), [], 0, "10 of OLD's 20 cells and 10 of NEW's 30."),
        (range(12, 30), [], 0, "9 of OLD's 20 cells and 9 of NEW's 18."),
        (range(12, 31), [], 3, "9 of OLD's 20 cells and 9 of NEW's 19."),
    ],
)
def test_coverage(gate, new, options, status, coverage):
    found, report = gate(BASE, cells(new), *options)
    assert (found, report["conclusion"].partition(" Covers ")[2]) == (status, coverage)


@pytest.mark.parametrize(
    ("reached", "options", "status"),
    [
        ((2, None), [], 3),
        ((15, None), [], 0),
        ((19, None), ["--strict"], 3),
        ((None, 2), [], 3),
        ((None, 19), [], 3),
        ((2, 2), [], 3),
    ],
)
def test_a_side_that_was_cut_short(gate, reached, options, status):
    found, report = gate(BASE, BASE, *options, reached=reached)
    assert (found, report["cells"][0]["verdict"]) == (status, "not measured")
    assert "stopped early" in report["warnings"][0]


@pytest.mark.parametrize(("word", "status"), [("error", 3), ("unsupported", 0)])
def test_a_baseline_that_mostly_failed_is_no_baseline(gate, word, status):
    old = cells([1, 2]) + cells(range(3, 21), status=word)
    assert gate(old, BASE)[0] == status


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--strict"], 3)])
def test_an_environment_that_vanished_is_named(gate, options, status):
    found, report = gate(BASE + cells([1], env="other-1"), BASE, *options)
    assert (found, report["warnings"][1]) == (status, "NEW has none of OLD's cells of other-1.")


@pytest.mark.parametrize("was", ["ok", "unsupported", "error", "timeout", "unreached", "absent"])
@pytest.mark.parametrize("wrong_rounds", [1, 3])
def test_any_change_into_wrong_fails(gate, was, wrong_rounds):
    old = BASE if was == "absent" else odd(status="ok" if was == "unreached" else was)
    new = odd()
    new[-wrong_rounds:] = [replace(r, status="wrong", reason="why") for r in new[-wrong_rounds:]]
    status, report = gate(old, new, reached=(20 if was == "unreached" else None, None))
    worst = report["cells"][0]
    assert (status, worst["new_status"], worst["reason"][:10]) == (1, "wrong", "wrong: why")


@pytest.mark.parametrize(
    ("was", "now", "status"),
    [("unsupported", "error", 1), ("wrong", "wrong", 0), ("error", "timeout", 0)],
)
def test_other_changes_of_status(gate, was, now, status):
    found, report = gate(odd(status=was), odd(status=now))
    assert found == status
    assert status or f"1 cell of a/x ended as {now}" in report["warnings"][0]


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        (STEADY, [100, 1000, 1000], 3),
        (STEADY, [100, 100, 1000], 3),
        (STEADY, [100, 100, 100, 100, 300, 300], 3),
        (STEADY, [100, 120, 120], 3),
        ([100, 100, 1000], [200, 200, 200], 3),
        ([100, 1000, 1000], STEADY, 0),
        ([100, 100, 1000], [100, 100, 1000], 0),
    ],
)
@pytest.mark.parametrize("card", ["one", "two"])
def test_slow_rounds_cannot_hide_in_their_own_noise(gate, old, new, status, card):
    found, report = gate(odd(1, old), odd(1, new), card=card)
    assert (found, report["cells"][0]["verdict"]) == (status, "not enough data")


@pytest.mark.parametrize("role", ["yardstick", "ceiling"])
@pytest.mark.parametrize(
    "changes",
    [{"factor": 2}, {"times": [100, 900, 900]}, {"status": "wrong"}, {"status": "error"}],
    ids=str,
)
def test_yardsticks_and_ceilings_only_warn(tmp_path, role, changes):
    old, new = (
        open_side(store(tmp_path / name, BASE + cells(range(1, 31), impl="t/y", role=role, **own)))
        for name, own in (("old", {}), ("new", changes))
    )
    comparison = compare(old, new, 0.03, strict=True)
    assert as_gate(comparison).status == as_reproduction(comparison).status == 0
    assert any(role in text or "t/y" in text for text in comparison.warnings)


@pytest.mark.parametrize(
    ("new", "card", "slower"),
    [
        (odd(1.05), "one", 1),
        (odd(1.05), "two", 0),
        (odd(1.10), "two", 1),
        (cells([*range(1, 21), 99], 1.10), "two", 21),
    ],
    ids=["one card", "two cards", "one slow cell", "all slow"],
)
def test_another_card_is_allowed_a_few_percent_and_no_more(gate, new, card, slower):
    status, report = gate(odd(), new, card=card)
    assert sum(cell["verdict"] == "slower" for cell in report["cells"]) == slower
    assert status == bool(slower)
    assert ("different cards" in report["conclusion"]) == (card == "two")
    assert slower or "1 cell of a/x took over 3% longer" in report["warnings"][1]


@pytest.mark.parametrize(
    ("new_us", "card", "status"), [(1.344, "two", 0), (1.376, "two", 1), (1.344, "one", 1)]
)
def test_another_card_may_add_a_tenth_of_a_microsecond_to_the_shortest(gate, new_us, card, status):
    assert gate(odd(1.248 / 100), odd(new_us / 100), card=card)[0] == status


@pytest.mark.parametrize(("card", "status"), [("one", 1), ("two", 0)])
def test_a_reproduction_allows_for_the_card_too(tmp_path, card, status):
    old, new = store(tmp_path / "old", odd()), store(tmp_path / "new", odd(0.94), card)
    assert as_reproduction(compare(open_side(old), open_side(new), 0.05)).status == status


@pytest.mark.parametrize("form", ["text", "md", "json"])
def test_the_verdict_is_first_then_the_worst_cells_and_the_provenance_last(tmp_path, capsys, form):
    def side(name, card, *factors):
        rows = [row for n, by in enumerate(factors) for row in cells([1], by, impl=f"a/n{n}")]
        return store(tmp_path / name, rows, card)

    sides = side("old", "one", 1, 1, 1), side("new", "cafe", 1, 1.2, 1.5)
    assert cli.main(["compare", *sides, f"--format={form}"]) == 1
    out = capsys.readouterr().out
    first = "Failed: 2 of the cells got worse. Covers 3 of OLD's 3 cells and 3 of NEW's 3"
    assert first in out.splitlines()[0]
    assert out.index("a/n2") < out.index("a/n1") < out.index("a/n0") < out.index("cafe")


def compiled(factor, impl="torch/compiled", library="torch 2.16.0", **kernel):
    known = {"name": "triton_per_fused_0", "threads": 64, "registers": 32, "shared_bytes": 32}
    kernels = [Activity(start_us=0, end_us=1, **known | kernel)]
    return odd(factor, impl=impl, library=library, kernels=kernels)


def test_another_tile_from_one_torch_compile_is_not_judged_either_way(gate, tmp_path):
    status, report = gate(compiled(1), compiled(1.7, registers=95, shared_bytes=128))
    assert (status, report["cells"][0]["verdict"]) == (0, "not enough data")
    assert "In 1 cell of torch/compiled, torch.compile chose another tile" in report["warnings"][0]
    old, new = (open_side(str(tmp_path / name)) for name in ("old", "new"))
    assert as_reproduction(compare(new, old, 0.05, strict=True)).status == 0


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {}),
        ({}, {"registers": 95, "library": "torch 2.17.0"}),
        ({}, {"registers": 95, "name": "triton_red_fused_0"}),
        ({"registers": None}, {}),
        ({"impl": "mine/compiled"}, {"impl": "mine/compiled", "registers": 95}),
    ],
)
def test_a_compiled_kernel_that_is_slower_for_any_other_cause_fails(gate, old, new):
    status, report = gate(compiled(1, **old), compiled(1.7, **new))
    assert (status, report["cells"][0]["verdict"]) == (1, "slower")


def test_the_published_runs_show_that_torch_compile_chooses_by_chance():
    sides = [open_side(str(ROOT / "reports/published" / gpu)) for gpu in ("h100/fp8", "h200")]
    shared = [cell for cell in compare(*sides, 0.03).cells if cell.shares_inputs]
    slower = [cell._replace(verdict=Verdict.SLOWER) for cell in shared]
    excused = [cell.new for cell in excuse_retuned(slower, *sides) if cell.reason == RETUNED]
    assert {row["impl"] for row in excused} == {"torch/compiled"}
    assert ("fp8-quant", 1) in {(row["op"], row["m"]) for row in excused}


@pytest.mark.parametrize("gpu", ["h100", "h200"])
def test_a_run_with_extra_rounds_passes_against_itself_with_few_cells_too_noisy(gpu):
    side = open_side(str(ROOT / "reports/published" / gpu))
    comparison = compare(side, side, 0.03, strict=True)
    assert as_gate(comparison).status == 0
    timed = [cell for cell in comparison.cells if cell.ratio]
    assert comparison.count(Verdict.NO_DATA) < len(timed) / 20


def test_the_cards_benchmark_can_leave_out_a_kernel_that_one_run_calls_wrong(tmp_path):
    wrong = cells([1], impl="b/y", status="wrong", reason="a probe")
    one = store(tmp_path / "a", [*BASE, *cells([1], impl="b/y")])
    two = store(tmp_path / "b", [*BASE, *wrong], "two")
    for impls, statuses in (([], [1, 0]), (["a/*"], [0, 0])):
        pairs = cards.measure([one, f"{two}@env-1"], impls)["pairs"]
        assert [pair["exit_status"] for pair in pairs] == statuses


def test_the_cards_benchmark_measures_the_spread_and_plants_slowdowns(tmp_path):
    one, two = store(tmp_path / "a", odd()), store(tmp_path / "b", odd(1.05), "two")
    figures = cards.measure([one, two])
    assert figures["difference_percent"]["contenders"]["largest"] == 5
    assert [pair["exit_status"] for pair in figures["pairs"]] == [0, 0]
    # Towards the faster card, the odd cell's 10% reads as 4.8%.
    for name in ("one_cell", "one_implementation", "every_cell"):
        assert figures["slowdown"][name] == {"planted": 42, "caught": 41, "share": 0.9762}
    passed = {item["allowance"]: item["passed_on_time"] for item in figures["other_allowances"]}
    assert (passed[0.015], passed[0.02]) == (1, 2)
    with pytest.raises(ReportError, match="on different cards"):
        cards.measure([one, one])


def test_the_first_line_gives_a_reason_only_for_the_cells_that_have_it(tmp_path):
    slow, level = cells([1, 2], times=[100, 130, 160]), cells([3], times=[80, 100, 125])
    old, new = store(tmp_path / "a", cells([1, 2, 3])), store(tmp_path / "b", slow + level)
    text = as_gate(compare(open_side(old), open_side(new), 0.03)).text
    assert text.startswith("Cannot judge 3 of the cells. For 2 of them: far slower")
