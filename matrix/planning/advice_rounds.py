"""The later rounds of `advise`. Clear losers get none, and close rivals get the most.

Each stage follows from the rows of the earlier ones alone, so a resumed run goes on where it
stopped. A stage has several rounds, so that their processes can start side by side.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

from narrowbench.harness.records.cells import Cell
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.matrix.planning.rounds import Times, as_round
from narrowbench.reports.analysis.advice.backend_results import AdviceResults, BackendResult
from narrowbench.reports.analysis.advice.backend_selection import BackendSelector
from narrowbench.reports.results.load import load_results


class EliminationRounds:
    """The `RoundPolicy` of a plan that has only a first round, whose results decide the rest."""

    label = ("cell that may yet win", "cells that may yet win")

    def next_cells(self, share: list[Cell], times: Times, folder: Path) -> list[Cell]:
        return next_stage(folder)

    def lacking(self, share: list[Cell], times: Times, folder: Path) -> list[Cell]:
        return [cell for cell in share if cell.key not in times] or next_stage(folder)

    def environments(self, plan: list[Cell], lacking: list[Cell]) -> set[str]:
        return {cell.env for cell in plan if lacking}  # A later stage may go back to any.


def next_stage(folder: Path) -> list[Cell]:
    """Give the cells of the next stage in this folder, once its first round is over."""
    results = load_results([folder])
    (run,) = results.runs.values()
    evidence = AdviceResults(results, run, load_engines().engines)
    stored, fewest = {row.key for row in results.measurements}, evidence.question.rounds
    for done, last, entrants in ((1, fewest, _may_win), (fewest, run.max_rounds or 0, _close)):
        keys = {cell.key for cell in _cells(evidence, done, entrants)}
        cells = [cell for cell in run.plan if cell.key in keys]
        rounds = (as_round(cells, number) for number in range(done + 1, last + 1) if cells)
        if lacking := [cell for own in rounds for cell in own if cell.key not in stored]:
            return lacking
    return []


def _cells(
    evidence: AdviceResults,
    last_round: int,
    entrants: Callable[[BackendSelector], list[BackendResult]],
) -> Iterator[Cell]:
    for env in evidence.engines:
        for contest in evidence.contests(env, last_round):
            for trial in entrants(BackendSelector(contest, evidence.question)):
                yield from trial.every_row


def _may_win(selector: BackendSelector) -> list[BackendResult]:
    """Give the backends that may still win after the first round, and the default.

    The default runs even alone, for the interval of its time.
    """
    return [selector.contest.default, *filter(selector.may_still_win, selector.runners)]


def _close(selector: BackendSelector) -> list[BackendResult]:
    rivals = selector.close_rivals()
    return [selector.contest.default, *rivals] if rivals else []
