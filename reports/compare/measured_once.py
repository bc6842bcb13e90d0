"""Cells that `advise` measures only once, whatever `--rounds` says.

They are the backends that lose at once, a server's single steps, and the servers that are not
advised. No new run would give them an interval, so they must not keep a comparison undecided.
"""

from collections import defaultdict

from narrowbench.harness.records.operations.servers import SERVING
from narrowbench.reports.compare.sides import Side
from narrowbench.reports.compare.verdicts import WILD_ROUND, Judged, Verdict

_NOT_VERIFIED = "one start gives no interval; use advise --verify"


def excuse_measured_once(cells: list[Judged], old: Side, new: Side) -> list[Judged]:
    """Set aside the cells of two runs of `advise` that have no interval.

    That needs an interval for what decides the advice: a server, or else a lone layer.
    """
    if not (old.run.has_advice and new.run.has_advice):
        return cells
    by_env = defaultdict(list)
    for cell in cells:
        by_env[cell.new["env"]].append(cell)

    def excused(cell: Judged) -> Judged:
        if cell.verdict is not Verdict.NO_DATA or cell.interval or not cell.ratio:
            return cell
        own = by_env[cell.new["env"]]
        servers = [other for other in own if other.new["op"] == SERVING and other.ratio]
        if not any(other.interval for other in servers or own):
            return cell._replace(reason=_NOT_VERIFIED) if servers else cell
        if cell.ratio > WILD_ROUND:
            return cell._replace(reason="far slower, in its only round", suspect=True)
        return cell._replace(verdict=Verdict.MEASURED_ONCE, reason=None, suspect=False)

    return list(map(excused, cells))
