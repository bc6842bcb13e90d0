"""Split a plan between GPUs. Cards differ by a percent or two, so rivals must share one."""

from collections.abc import Hashable

from narrowbench.harness.records.cells import Cell


def split(plan: list[Cell], count: int) -> list[list[Cell]]:
    """Each share keeps the plan's order, and has every round of its shapes."""
    shares: list[list[Cell]] = [[] for _ in range(count)]
    turns: dict[Hashable, int] = {}
    for cell in plan:
        if cell.role == "ceiling":
            # Every card's cells are measured against these, so the cards take turns.
            turn = cell.round - 1
        else:
            turn = turns.setdefault((cell.suite, cell.parts.shape), len(turns))
        shares[turn % count].append(cell)
    return shares
