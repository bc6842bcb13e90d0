"""The later rounds of `advise`. Clear losers get none, and close rivals get the most.

Each stage follows from the rows of the earlier ones alone, so a resumed run goes on where it
stopped. A stage has several rounds, so that their processes can start side by side.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

from narrowbench.harness.records.cells import Cell
from narrowbench.matrix.catalog.environments.engines import load_flags
from narrowbench.matrix.planning.rounds import as_round
from narrowbench.reports.analysis.advice.backend_results import AdviceResults, BackendResult
from narrowbench.reports.analysis.advice.backend_selection import BackendSelector
from narrowbench.reports.results.load import load_results


def next_stage(folder: Path) -> list[Cell]:
    """What the race in this folder still lacks, once its first round is over."""
    results = load_results([folder])
    (run,) = results.runs.values()
    evidence = AdviceResults(results, run, load_flags().engines)
    stored, fewest = {row.key for row in results.measurements}, evidence.question.rounds
    for done, last, entrants in ((1, fewest, _hopeful), (fewest, run.max_rounds or 0, _close)):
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


def _hopeful(judge: BackendSelector) -> list[BackendResult]:
    """The default runs even alone, for the interval of its time."""
    return [judge.contest.default, *filter(judge.earned_rounds, judge.runners)]


def _close(judge: BackendSelector) -> list[BackendResult]:
    rivals = judge.close_rivals()
    return [judge.contest.default, *rivals] if rivals else []
