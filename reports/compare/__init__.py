"""Judge new results against old ones, cell by cell."""

from collections import Counter
from dataclasses import dataclass, replace

from narrowbench.harness.records.text import counted
from narrowbench.reports.compare import cautions
from narrowbench.reports.compare.changes import ProvenanceChange, ceiling_moves, provenance_changes
from narrowbench.reports.compare.coverage import Coverage, coverage_of
from narrowbench.reports.compare.measured_once import excuse_measured_once
from narrowbench.reports.compare.retuned import excuse_retuned
from narrowbench.reports.compare.sides import Side, is_unreached, pair_cells
from narrowbench.reports.compare.verdicts import (
    WORSE,
    Judged,
    Verdict,
    judge_newcomers,
    judge_pairs,
    worst_first,
)
from narrowbench.reports.results.errors import ReportError

PASSED, FAILED, UNDECIDED = 0, 1, 3
# Among many cells, a few are always too noisy to judge.
_MOST_UNDECIDED = 0.1


@dataclass(frozen=True)
class Comparison:
    old: Side
    new: Side
    threshold: float
    cells: list[Judged]  # The worst first, and the yardsticks last.
    changes: list[ProvenanceChange]
    warnings: list[str]
    coverage: Coverage
    strict: bool = False

    @property
    def gating(self) -> list[Judged]:
        return [cell for cell in self.cells if cell.gates]

    def count(self, *verdicts: Verdict) -> int:
        return sum(cell.verdict in verdicts for cell in self.cells)

    @property
    def tally(self) -> str:
        """Count the verdicts. As in a run's verdict, the total omits cells that are never ok."""
        timed = [cell for cell in self.gating if cell.verdict is not Verdict.NEVER_OK]
        sentences = [_tally(timed, "cell")]
        if others := len(self.gating) - len(timed):
            sentences.append(f"{counted(others, 'other is', 'others are')} {Verdict.NEVER_OK}.")
        if yardsticks := [cell for cell in self.cells if not cell.gates]:
            nouns = "yardstick, which only warns", "yardsticks, which only warn"
            sentences.append(_tally(yardsticks, *nouns))
        return " ".join(sentences)


def _tally(cells: list[Judged], *nouns: str) -> str:
    counts = Counter(cell.verdict for cell in cells).most_common()
    found = ", ".join(f"{count} {verdict}" for verdict, count in counts)
    return f"{counted(len(cells), *nouns)}{': ' * bool(found)}{found}."


@dataclass(frozen=True)
class Conclusion:
    status: int
    text: str  # The verdict and the coverage, on one line.


def require_threshold(percent: float) -> float:
    """Check `--threshold`, which is in percent, and give it as a fraction."""
    if not 0 <= percent <= 1000:
        raise ReportError(f"--threshold must be from 0 to 1000 percent, not {percent:g}")
    return percent / 100


def compare(old: Side, new: Side, threshold: float, *, strict: bool = False) -> Comparison:
    """Judge the new side against the old.

    If `strict`, the gate wants every cell of the old side.
    """
    pairing = pair_cells(old, new)
    judged = excuse_measured_once(judge_pairs(pairing.pairs, threshold), old, new)
    judged = excuse_retuned(judged, old, new)
    cells = worst_first(judged + judge_newcomers(pairing.only_new))
    warnings = [
        *cautions.about_gaps(old, new, pairing, cells),
        *cautions.about_cards(cells, threshold),
        *cautions.about_retuning(cells),
        *cautions.about_yardsticks(cells),
        *ceiling_moves(old, new, threshold),
    ]
    changes, coverage = provenance_changes(old, new), coverage_of(pairing, cells)
    return Comparison(old, new, threshold, cells, changes, warnings, coverage, strict)


def as_gate(comparison: Comparison) -> Conclusion:
    """Conclude on a comparison as the gate of an upgrade: nothing may get worse."""
    if failures := sum(cell.verdict in WORSE for cell in comparison.gating):
        verdict = Conclusion(FAILED, f"Failed: {failures} of the cells got worse.")
    else:
        verdict = _undecided(comparison) or Conclusion(PASSED, "Passed: no regression.")
    return _with_coverage(verdict, comparison.coverage)


def as_reproduction(comparison: Comparison) -> Conclusion:
    """Conclude on whether the new side reproduces the old.

    A faster time fails too. On another GPU model, only the inputs and the accuracy count.
    """
    cells, coverage = comparison.gating, comparison.coverage
    checked = sum(cell.shares_inputs for cell in cells)
    is_same_model = comparison.old.run.gpu == comparison.new.run.gpu
    if failures := sum(c.verdict in (*WORSE, Verdict.FASTER) or c.lost_inputs for c in cells):
        verdict = Conclusion(FAILED, f"Not reproduced: {failures} of the cells differ.")
    elif is_same_model:
        agreed = Conclusion(PASSED, "Reproduced: times and accuracy agree.")
        verdict = _undecided(comparison) or agreed
    elif not checked:
        verdict = _cannot_judge("no cell ran on both GPUs with the same inputs")
    else:
        verdict = _uncovered(comparison) or Conclusion(
            PASSED,
            "Reproduced on another GPU model: inputs and accuracy agree in the "
            f"{counted(checked, 'cell')} that ran on both. Times are not judged.",
        )
    return _with_coverage(verdict, coverage if is_same_model else replace(coverage, unjudged=0))


def _with_coverage(verdict: Conclusion, coverage: Coverage) -> Conclusion:
    shared = coverage.shared
    old = counted(coverage.old, "cell")
    text = f"Covers {shared} of OLD's {old} and {shared} of NEW's {coverage.new}"
    text += f", with {coverage.unjudged} not judged" if coverage.unjudged else ""
    text += ", allowing for different cards" if coverage.across_cards else ""
    return replace(verdict, text=f"{verdict.text} {text}.")


def _cannot_judge(reason: str) -> Conclusion:
    return Conclusion(UNDECIDED, f"Cannot judge: {reason}.")


def _uncovered(comparison: Comparison) -> Conclusion | None:
    coverage = comparison.coverage
    if count := sum(c.old["status"] == "ok" and is_unreached(c.new) for c in comparison.gating):
        return _cannot_judge(f"NEW stopped before {count} of OLD's cells; finish it with --resume")
    if not coverage.shared:
        return _cannot_judge("no contender's cell has a time on both sides")
    if coverage.is_thin:
        return _cannot_judge("the shared cells are under half of each side's")
    if comparison.strict and coverage.missing:
        return _cannot_judge(
            f"--strict wants all of OLD's cells, and {coverage.missing} were not compared"
        )
    return None


def _undecided(comparison: Comparison) -> Conclusion | None:
    if uncovered := _uncovered(comparison):
        return uncovered
    cells = comparison.gating
    unjudged = [c for c in cells if c.verdict in (Verdict.NO_DATA, Verdict.NOT_COMPARABLE)]
    judged = sum(cell.verdict in (Verdict.SAME, Verdict.FASTER) for cell in cells)
    if len(unjudged) > _MOST_UNDECIDED * (judged + len(unjudged)):
        ((reason, count),) = Counter(cell.reason for cell in unjudged).most_common(1)
        which = ":" if count == len(unjudged) else f". For {count} of them:"
        return Conclusion(UNDECIDED, f"Cannot judge {len(unjudged)} of the cells{which} {reason}.")
    if suspects := sum(cell.suspect for cell in unjudged):
        return Conclusion(
            UNDECIDED,
            f"Cannot judge {suspects} of the cells, which look slower but are noisy: make a new "
            "run with more --rounds.",
        )
    return None
