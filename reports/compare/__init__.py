"""Judge new results against old ones, cell by cell."""

from collections import Counter
from dataclasses import dataclass

from narrowbench.reports.compare.changes import Change, ceiling_moves, provenance_changes
from narrowbench.reports.compare.sides import Side, pair_cells
from narrowbench.reports.compare.verdicts import Judged, Verdict, judge_pairs
from narrowbench.reports.results.errors import ReportError

PASSED, FAILED, UNDECIDED = 0, 1, 3
# Among many cells, a few are always too noisy to judge.
_MOST_UNDECIDED = 0.1


@dataclass(frozen=True)
class Comparison:
    old: Side
    new: Side
    threshold: float
    cells: list[Judged]
    changes: list[Change]
    warnings: list[str]

    def count(self, *verdicts: Verdict) -> int:
        return sum(cell.verdict in verdicts for cell in self.cells)

    @property
    def tally(self) -> str:
        counts = Counter(cell.verdict for cell in self.cells).most_common()
        found = ", ".join(f"{count} {verdict}" for verdict, count in counts)
        return f"{len(self.cells)} cells{': ' * bool(found)}{found}."


@dataclass(frozen=True)
class Conclusion:
    status: int
    text: str


def require_threshold(percent: float) -> float:
    """Give it as a fraction."""
    if not 0 <= percent <= 1000:
        raise ReportError(f"--threshold must be from 0 to 1000 percent, not {percent:g}")
    return percent / 100


def compare(old: Side, new: Side, threshold: float) -> Comparison:
    pairs, warnings = pair_cells(old, new)
    warnings += ceiling_moves(old, new, threshold)
    cells = judge_pairs(pairs, threshold)
    return Comparison(old, new, threshold, cells, provenance_changes(old, new), warnings)


def as_gate(comparison: Comparison) -> Conclusion:
    """For an upgrade: nothing may get worse."""
    if failures := comparison.count(Verdict.SLOWER, Verdict.BROKEN, Verdict.LESS_ACCURATE):
        return Conclusion(FAILED, f"Failed: {failures} of the cells got worse.")
    return _undecided(comparison) or Conclusion(PASSED, "Passed: no regression.")


def as_reproduction(comparison: Comparison) -> Conclusion:
    """A faster time fails too. On another GPU model, only the inputs and the accuracy count."""
    differing = Verdict.SLOWER, Verdict.FASTER, Verdict.BROKEN, Verdict.LESS_ACCURATE
    failures = comparison.count(*differing) + sum(cell.lost_inputs for cell in comparison.cells)
    if failures:
        return Conclusion(FAILED, f"Not reproduced: {failures} of the cells differ.")
    if comparison.old.run.gpu == comparison.new.run.gpu:
        return _undecided(comparison) or Conclusion(PASSED, "Reproduced: times and accuracy agree.")
    checked = sum(cell.shares_inputs for cell in comparison.cells)
    if not checked:
        return Conclusion(UNDECIDED, "Cannot judge: no cell ran on both GPUs with the same inputs.")
    return Conclusion(
        PASSED,
        f"Reproduced on another GPU model: inputs and accuracy agree in the {checked} cells that "
        "ran on both. Times are not judged.",
    )


def _undecided(comparison: Comparison) -> Conclusion | None:
    cells = comparison.cells
    unjudged = [c for c in cells if c.verdict in (Verdict.NO_DATA, Verdict.NOT_COMPARABLE)]
    judged = comparison.count(Verdict.SAME, Verdict.FASTER)
    if not (judged or unjudged):
        return Conclusion(UNDECIDED, "Cannot judge: no cell has a time on both sides.")
    if len(unjudged) > _MOST_UNDECIDED * (judged + len(unjudged)):
        reason = Counter(cell.reason for cell in unjudged).most_common(1)[0][0]
        return Conclusion(UNDECIDED, f"Cannot judge {len(unjudged)} of the cells: {reason}.")
    if suspects := sum(cell.suspect for cell in unjudged):
        return Conclusion(
            UNDECIDED,
            f"Cannot judge {suspects} of the cells, which were slower in every round but are "
            "noisy: add rounds.",
        )
    return None
