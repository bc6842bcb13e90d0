"""How much of each side a comparison reaches."""

from dataclasses import dataclass

from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.compare.sides import Pairing, is_contender, is_unreached
from narrowbench.reports.compare.verdicts import Judged, Verdict


@dataclass(frozen=True)
class Coverage:
    """Counts of contenders' cells. A side's own leave out those that it calls unsupported."""

    old: int
    new: int
    shared: int  # Timed in OLD, and tried in NEW.
    unjudged: int  # Of the shared: too noisy, measured once, or not comparable.
    missing: int  # Of OLD's plan: not in NEW's, not reached by a side, or not comparable.
    across_cards: int  # Of the shared.

    @property
    def is_thin(self) -> bool:
        """Tell whether the two runs mostly miss each other. A subset of either side is fine."""
        return 2 * self.shared < min(self.old, self.new)


def coverage_of(pairing: Pairing, cells: list[Judged]) -> Coverage:
    def count(rows: list[Row]) -> int:
        return sum(is_contender(row) and row["status"] != "unsupported" for row in rows)

    gating = [cell for cell in cells if cell.gates]
    shared = [
        cell
        for cell in gating
        if cell.old["status"] == "ok"
        and cell.new["status"] != "unsupported"
        and not is_unreached(cell.new)
    ]
    lost = (Verdict.NOT_MEASURED, Verdict.NOT_COMPARABLE)
    unjudged = (Verdict.NO_DATA, Verdict.MEASURED_ONCE, Verdict.NOT_COMPARABLE)
    return Coverage(
        old=count([old for old, _ in pairing.pairs] + pairing.only_old),
        new=count([new for _, new in pairing.pairs] + pairing.only_new),
        shared=len(shared),
        unjudged=sum(cell.verdict in unjudged for cell in shared),
        missing=len(pairing.only_old) + sum(cell.verdict in lost for cell in gating),
        across_cards=sum(cell.changed_card for cell in shared),
    )
