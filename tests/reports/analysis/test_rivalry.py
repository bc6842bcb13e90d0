"""Who may compete, and who is faster: every part of a report must agree."""

import pytest

from narrowbench.matrix.commands.report import open_report
from narrowbench.reports.analysis.comparison_rules import Outcome, between, outcome
from narrowbench.reports.output.render import render
from tests.reports.analysis.test_findings import MODEL, on_weight
from tests.support import strict_json
from tests.support.stored import markdown_of, row, tables, write


@pytest.mark.parametrize(
    ("ratio", "interval", "expected"),
    [
        (0.9, (0.88, 0.92), Outcome.FASTER),
        (1.1, (1.08, 1.12), Outcome.SLOWER),
        (1.0, (0.99, 1.01), Outcome.TIED),
        (1.005, (1.004, 1.006), Outcome.TIED),
        (0.62, (0.024, 16), Outcome.INCONCLUSIVE),
        (1.0, (0.5, 2), Outcome.INCONCLUSIVE),
        (0.5, None, Outcome.INCONCLUSIVE),
    ],
)
def test_a_wide_interval_is_neither_a_lead_nor_a_tie(ratio, interval, expected):
    assert outcome(ratio, interval, 0.01) is expected


def test_the_verdict_is_the_same_from_either_side():
    quick, slow = [99, 100, 101], [104, 105, 106]
    assert (between(quick, slow), between(slow, quick)) == (Outcome.FASTER, Outcome.SLOWER)
    assert between(quick, slow, is_apart=True) is Outcome.TIED


@pytest.mark.parametrize("other", ["narrowbench/triton", "torch/emulated"])
def test_our_kernels_and_emulations_are_in_no_best_mix(tmp_path, other):
    times = {"a/x": (10, 40), "b/y": (30, 20), other: (1, 1)}
    rows = [on_weight(impl, own[n - 1], 1, n) for impl, own in times.items() for n in (1, 2)]
    without, beside = (
        tables(markdown_of(write(tmp_path / str(len(own)), own, models=[MODEL])))
        for own in (rows[:4], rows)
    )
    mixes = [
        [
            text
            for own in found.values()
            for table in own
            for line in table
            for name, text in line.items()
            if name.startswith("Best mix")
        ]
        for found in (without, beside)
    ]
    assert mixes[0] == mixes[1] != []


def test_the_best_choice_is_ours_only_where_no_librarys_kernel_ran(tmp_path):
    rows = [row("narrowbench/triton", 1, m) for m in (1, 2)] + [row("a/x", 9, 1)]
    best = strict_json(render(open_report([write(tmp_path, rows)], []), "best"))
    assert [choice["best"]["impl"] for choice in best] == ["a/x", "narrowbench/triton"]
