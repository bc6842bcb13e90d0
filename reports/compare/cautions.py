"""What a comparison must say, though it decides nothing."""

from collections import Counter

from narrowbench.harness.records.reasons import NOT_REACHED
from narrowbench.harness.records.results import FAILURES
from narrowbench.harness.records.text import counted
from narrowbench.reports.analysis.collate import Row, records
from narrowbench.reports.compare.retuned import RETUNED
from narrowbench.reports.compare.sides import Pairing, Side, is_unreached
from narrowbench.reports.compare.verdicts import (
    CARD_ALLOWANCE_US,
    WORSE,
    Judged,
    Verdict,
    limit_across_cards,
)


def about_cards(cells: list[Judged], threshold: float) -> list[str]:
    moved = [cell for cell in cells if cell.gates and cell.ratio and cell.changed_card]
    if not moved:
        return []
    found = [
        f"{counted(len(moved), 'cell')} ran on different cards of one model. Cards differ, so the "
        f"threshold for these is {limit_across_cards(threshold) - 1:.1%}, not "
        f"{100 * threshold:g}%, and at least {CARD_ALLOWANCE_US:g} µs."
    ]
    excused = [c for c in moved if c.verdict is Verdict.SAME and (c.ratio or 0) > 1 + threshold]
    if excused:
        found.append(
            f"{counted(len(excused), 'cell')} of {_named([cell.new for cell in excused])} took "
            f"over {100 * threshold:g}% longer, which the card may explain. To be sure, run both "
            "sides on one card."
        )
    return found


def about_retuning(cells: list[Judged]) -> list[str]:
    if not (rows := [cell.new for cell in cells if cell.reason == RETUNED]):
        return []
    return [
        f"In {counted(len(rows), 'cell')} of {_named(rows)}, {RETUNED}. Its choice varies by "
        "chance, so those times are not judged."
    ]


def about_yardsticks(cells: list[Judged]) -> list[str]:
    worse = [c for c in cells if not c.gates and (c.verdict in WORSE or c.suspect or c.lost_inputs)]
    if not worse:
        return []
    return [
        f"{counted(len(worse), 'cell')} of the yardstick {_named([cell.new for cell in worse])} "
        "got worse, or may have. That points at the card or at torch, and fails nothing."
    ]


def about_gaps(old: Side, new: Side, pairing: Pairing, cells: list[Judged]) -> list[str]:
    found = []
    for name, side, alone in (("OLD", old, pairing.only_old), ("NEW", new, pairing.only_new)):
        if alone:
            which = f"{counted(len(alone), 'cell')} of {_named(alone)}"
            found.append(f"Planned only in {name}, and not judged: {which}.")
        envs = {env.name for env in side.envs}
        rows = (row for row in side.results.measurements if row.env in envs)
        if count := sum(row.cause == NOT_REACHED for row in rows):
            missing = counted(count, "planned measurement was", "planned measurements were")
            found.append(f"{name} stopped early: {missing} not made.")
    paired = {row["env"] for row, _ in pairing.pairs}
    if gone := dict.fromkeys(row["env"] for row in pairing.only_old if row["env"] not in paired):
        found.append(f"NEW has none of OLD's cells of {', '.join(gone)}.")
    # What fails a gate is in the table. These failures have no baseline to be worse than.
    failing = [cell.new for cell in cells if cell.gates and cell.verdict is Verdict.NEVER_OK]
    failing += [row for row in pairing.only_new if row["status"] != "wrong"]
    failing += [row for row in records(new.rows) if row["role"] == "ceiling"]
    statuses = Counter(row["status"] for row in failing if not is_unreached(row))
    for status in (status for status in FAILURES if statuses[status]):
        named = _named([row for row in failing if row["status"] == status])
        which = f"{counted(statuses[status], 'cell')} of {named}"
        found.append(f"In NEW, {which} ended as {status}. That fails no gate.")
    return found


def _named(rows: list[Row]) -> str:
    return ", ".join(dict.fromkeys(row["impl"] for row in rows))
