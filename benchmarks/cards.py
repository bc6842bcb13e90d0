"""How far cards of one model differ, and whether `compare` allows for that and no more.

python -m benchmarks.cards OUT DIR DIR... [--impl GLOB]..., where each DIR is a run of the same
libraries on one GPU model, on at least two cards in all. This needs no GPU.

A slowdown is planted in the stored times: each round of a cell on the new side is multiplied by
1.1. So it carries the real noise of both cards and of their processes.
"""

import argparse
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import publish
from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.compare import PASSED, Comparison, as_gate, compare
from narrowbench.reports.compare.sides import Side, open_side
from narrowbench.reports.compare.verdicts import CARD_ALLOWANCE, Judged, Verdict, judge_pairs
from narrowbench.reports.results.errors import ReportError

THRESHOLD, SLOWDOWN = 0.03, 0.10
ALLOWANCES = [step / 200 for step in range(13)]
# Each lone slowdown takes a whole comparison, so a large run plants them in a seeded sample.
_MOST_LONE = 120

Pair = tuple[Row, Row]


def measure(folders: list[str], impls: Sequence[str] = ()) -> dict[str, Any]:
    sides = [open_side(folder, impls=impls) for folder in folders]
    if len(models := {side.run.gpu for side in sides}) != 1:
        raise ReportError(f"give runs on one GPU model, not {', '.join(sorted(map(str, models)))}")
    comparisons = {
        (old, new): compare(sides[old], sides[new], THRESHOLD)
        for old, new in itertools.permutations(range(len(sides)), 2)
    }
    across = [item for item in comparisons.values() if item.coverage.across_cards]
    if not across:
        raise ReportError("no two of these runs timed a cell on different cards")
    return {
        "gpu": models.pop(),
        "impls": list(impls),
        "threshold": THRESHOLD,
        "card_allowance": CARD_ALLOWANCE,
        "runs": list(map(_run, sides)),
        "difference_percent": {
            "contenders": _spread([c for item in across for c in item.cells if c.gates]),
            "yardsticks": _spread([c for item in across for c in item.cells if not c.gates]),
        },
        "worst_pair_on_one_card": _on_one_card(list(comparisons.values())),
        "pairs": [{"old": old, "new": new} | _pair(c) for (old, new), c in comparisons.items()],
        "slowdown": {
            "planted": f"each stored round of the new side, times {1 + SLOWDOWN:g}",
            "one_cell": _share([found for item in across for found in _caught_alone(item)]),
            "one_implementation": _share([f for item in across for f in _caught_by_impl(item)]),
            "every_cell": _share([f for item in across for f in _caught_together(item)]),
        },
        "other_allowances": [_with_allowance(across, allowance) for allowance in ALLOWANCES],
    }


def _run(side: Side) -> dict[str, Any]:
    itself, planned = compare(side, side, THRESHOLD), side.run.plan[-1].round
    timed = [cell for cell in itself.cells if cell.ratio]
    return {
        "run": side.run.run,
        "commit": side.run.narrowbench_commit,
        "cards": sorted({item.gpu.card for item in side.results.processes if item.gpu}),
        "timed_cells": len(timed),
        "rounds": planned,
        "cells_with_extra_rounds": sum(cell.new["rounds"] > planned for cell in timed),
        "too_noisy_against_itself": itself.count(Verdict.NO_DATA),
        "exit_status_against_itself": as_gate(itself).status,
    }


def _spread(cells: list[Judged]) -> dict[str, Any] | None:
    moved = [cell for cell in cells if cell.ratio and cell.changed_card]
    if not moved:
        return None
    percents = [100 * (max(c.ratio, 1 / c.ratio) - 1) for c in moved if c.ratio]
    figures = np.percentile(percents, [50, 95, 99, 100]).round(2).tolist()
    worst = moved[int(np.argmax(percents))].new
    names = ("median", "95th_percentile", "99th_percentile", "largest")
    return dict(zip(names, figures, strict=True)) | {
        "largest_in": f"{worst['impl']} {worst['op']} {worst['case']}"
    }


def _on_one_card(comparisons: list[Comparison]) -> dict[str, dict[str, float]]:
    """By card, as `stability` gives it: in percent, with the yardsticks."""
    spreads = defaultdict(list)
    for item in comparisons:
        timed = [cell for cell in item.cells if cell.ratio]
        if timed and not item.coverage.across_cards:
            percents = [100 * (max(c.ratio, 1 / c.ratio) - 1) for c in timed if c.ratio]
            spreads[" ".join(sorted(timed[0].new["cards"]))].append(
                np.percentile(percents, [50, 95])
            )
    worst = {card: np.max(own, axis=0).round(2).tolist() for card, own in spreads.items()}
    return {card: {"median": own[0], "95th_percentile": own[1]} for card, own in worst.items()}


def _pair(comparison: Comparison) -> dict[str, Any]:
    conclusion, timed = as_gate(comparison), [c for c in comparison.gating if c.ratio]
    ratios = [cell.ratio for cell in timed if cell.ratio]
    return {
        "different_cards": bool(comparison.coverage.across_cards),
        "exit_status": conclusion.status,
        "conclusion": conclusion.text,
        "median_ratio": round(float(np.median(ratios)), 4) if ratios else None,
        "verdicts": dict(Counter(cell.verdict.value for cell in timed)),
    }


def _timed_pairs(comparison: Comparison) -> list[Pair]:
    return [(cell.old, cell.new) for cell in comparison.gating if cell.ratio]


def _caught(pairs: list[Pair], places: set[int], allowance: float = CARD_ALLOWANCE) -> list[bool]:
    """Slow these cells. One that only leaves the gate undecided is not caught."""
    planted = [
        (old, new | {"round_times": [time * (1 + SLOWDOWN) for time in new["round_times"]]})
        if place in places
        else (old, new)
        for place, (old, new) in enumerate(pairs)
    ]
    cells = judge_pairs(planted, THRESHOLD, allowance)
    return [cells[place].verdict is Verdict.SLOWER for place in places]


def _caught_alone(comparison: Comparison) -> list[bool]:
    pairs = _timed_pairs(comparison)
    places = np.random.default_rng(0).permutation(len(pairs))[:_MOST_LONE].tolist()
    return [found for place in places for found in _caught(pairs, {place})]


def _caught_by_impl(comparison: Comparison) -> list[bool]:
    pairs = _timed_pairs(comparison)
    impls = [new["impl"] for _, new in pairs]
    groups = ({place for place, own in enumerate(impls) if own == impl} for impl in set(impls))
    return [found for places in groups for found in _caught(pairs, places)]


def _caught_together(comparison: Comparison, allowance: float = CARD_ALLOWANCE) -> list[bool]:
    pairs = _timed_pairs(comparison)
    return _caught(pairs, set(range(len(pairs))), allowance)


def _share(found: list[bool]) -> dict[str, Any]:
    return {"planted": len(found), "caught": sum(found), "share": round(float(np.mean(found)), 4)}


def _with_allowance(across: list[Comparison], allowance: float) -> dict[str, Any]:
    """What CARD_ALLOWANCE is chosen from."""
    again = [
        replace(item, cells=judge_pairs(_timed_pairs(item), THRESHOLD, allowance))
        for item in across
    ]
    caught = [found for item in across for found in _caught_together(item, allowance)]
    return {
        "allowance": allowance,
        "pairs": len(again),
        "passed_on_time": sum(as_gate(item).status == PASSED for item in again),
        "cells_called_slower": sum(item.count(Verdict.SLOWER) for item in again),
        "share_caught_with_every_cell_slow": _share(caught)["share"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--impl", action="append", default=[], help="as for `report`")
    arguments = parser.parse_args()
    try:
        publish(arguments.out, "cards", measure(arguments.folders, arguments.impl))
    except ReportError as error:
        raise SystemExit(str(error)) from error
