"""A comparison of two runs, as tables and warnings."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from narrowbench.harness.records.operations.servers import SERVING
from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.analysis.noise import CONFIDENCE
from narrowbench.reports.analysis.sections import geometric_mean
from narrowbench.reports.compare import Comparison
from narrowbench.reports.compare.verdicts import (
    CARD_ALLOWANCE_US,
    Judged,
    Verdict,
    limit_across_cards,
)
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.summary import condition_warnings
from narrowbench.reports.tables.table import Table

_UNCHANGED = (Verdict.SAME, Verdict.NEVER_OK)
_QUIET = (*_UNCHANGED, Verdict.MEASURED_ONCE)


def worst_cells(comparison: Comparison) -> list[Table]:
    """Give a table of the cells to look at, worst first, or no table if there are none."""
    loud = [cell for cell in comparison.cells if cell.verdict not in _QUIET]
    if comparison.old.run.gpu != comparison.new.run.gpu:
        loud = [c for c in loud if not c.shares_inputs or c.verdict is Verdict.LESS_ACCURATE]
    return [_cells("Cells to look at, worst first", loud, comparison)] if loud else []


def further_tables(comparison: Comparison) -> list[Table]:
    """Give the tables that follow the worst cells. The provenance is last."""
    found = []
    if comparison.old.run.gpu != comparison.new.run.gpu:
        moved = [cell for cell in comparison.cells if cell.shares_inputs]
        found += [_standings(moved), _moves(moved)]
    details = {"Unchanged cells": _UNCHANGED, "Cells measured once": (Verdict.MEASURED_ONCE,)}
    for title, verdicts in details.items():
        own = [cell for cell in comparison.cells if cell.verdict in verdicts]
        found.append(replace(_cells(title, own, comparison), detail=True))
    return [table for table in (*found, _changes(comparison)) if table.rows]


def _names(cells: list[Judged]) -> list[list[str]]:
    """Give each cell's implementation, operation and case.

    The environment is named only where there are several.
    """
    several = len({cell.new["env"] for cell in cells}) > 1
    return [
        [cell.new["impl"] + f"@{cell.new['env']}" * several, cell.new["op"], cell.new["case"]]
        for cell in cells
    ]


def _cells(title: str, cells: list[Judged], comparison: Comparison) -> Table:
    rows = [
        [
            *names,
            figures.figure(cell.old["time_us"]),
            figures.figure(cell.new["time_us"]),
            figures.ABSENT if cell.ratio is None else f"{cell.ratio:.3f}",
            "{:.3f} to {:.3f}".format(*cell.interval) if cell.interval else figures.ABSENT,
            cell.verdict
            + " (yardstick)" * (not cell.gates)
            + (f": {cell.reason}" if cell.reason else ""),
        ]
        for names, cell in zip(_names(cells), cells, strict=True)
    ]
    headers = ["Implementation", "Operation", "Case", "Old µs", "New µs", "Ratio", "Interval"]
    caption = (
        f"The ratio is the new time over the old. The {CONFIDENCE:.0%} intervals allow for the "
        f"number of cells. The threshold is {100 * comparison.threshold:g}%"
    )
    if any(cell.changed_card for cell in cells):
        caption += f", or {limit_across_cards(comparison.threshold) - 1:.1%} across cards"
        caption += f" and at least {CARD_ALLOWANCE_US:g} µs"
    if any(cell.new["op"] == SERVING for cell in cells):
        caption += f". The time of {SERVING} is that of a token, over all users"
    has_ratios = any(cell.ratio for cell in cells)
    return Table(
        title, [*headers, "Verdict"], rows, range(3, 7), f"{caption}." if has_ratios else ""
    )


def _changes(comparison: Comparison) -> Table:
    rows = [
        [item.where, item.what, item.old or "absent", item.new or "absent"]
        for item in comparison.changes
    ]
    return Table("What changed", ["In", "What", "Old", "New"], rows)


def _ranks(rows: list[Row]) -> list[int | None]:
    rivals: dict[Hashable, list[float]] = defaultdict(list)
    for row in (row for row in rows if row["role"] == "contender"):
        rivals[row["op"], row["case"]].append(row["time_us"])
    return [
        1 + sum(time < row["time_us"] for time in rivals[row["op"], row["case"]])
        if row["role"] == "contender"
        else None
        for row in rows
    ]


def _moves(cells: list[Judged]) -> Table:
    ranks = _ranks([cell.old for cell in cells]), _ranks([cell.new for cell in cells])
    rows = [
        [
            *names,
            figures.text(old_rank),
            figures.text(new_rank),
            figures.fraction(cell.old["of_roofline"]),
            figures.fraction(cell.new["of_roofline"]),
        ]
        for names, cell, old_rank, new_rank in zip(_names(cells), cells, *ranks, strict=True)
    ]
    headers = ["Implementation", "Operation", "Case", "Old rank", "New rank"]
    headers += ["Old roofline", "New roofline"]
    caption = "Ranks are among the kernels that ran on both GPUs."
    return Table("Each cell on both GPUs", headers, rows, range(3, 7), caption, detail=True)


def _standings(cells: list[Judged]) -> Table:
    ranks = _ranks([cell.old for cell in cells]), _ranks([cell.new for cell in cells])
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, (impl, op, _) in enumerate(_names(cells)):
        groups[op, impl].append(index)

    def roofline(rows: list[Row]) -> str:
        fractions = [row["of_roofline"] for row in rows if row["of_roofline"]]
        return figures.fraction(geometric_mean(fractions))

    rows = [
        [
            impl,
            op,
            str(len(places)),
            str(sum(ranks[0][place] != ranks[1][place] for place in places)),
            *(str(sum(side[place] == 1 for place in places)) for side in ranks),
            roofline([cells[place].old for place in places]),
            roofline([cells[place].new for place in places]),
        ]
        for (op, impl), places in sorted(groups.items())
    ]
    headers = ["Implementation", "Operation", "Cells", "Rank moved", "Old firsts", "New firsts"]
    headers += ["Old roofline", "New roofline"]
    caption = "Fractions of each GPU's own roofline, as geometric means."
    return Table("How the kernels moved", headers, rows, range(2, 8), caption)


def warnings(comparison: Comparison) -> list[str]:
    conditions = [
        f"{name}: {warning}"
        for name, side in (("OLD", comparison.old), ("NEW", comparison.new))
        for warning in (*condition_warnings(side.rows), *side.results.warnings)
    ]
    return [*comparison.warnings, *conditions]
