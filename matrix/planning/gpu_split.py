"""Split a plan between GPUs. Cards differ by a percent or two, so rivals must share one."""

from collections import Counter

from narrowbench.harness.records.cells import Cell


def split(plan: list[Cell], count: int) -> list[list[Cell]]:
    """Split a plan into `count` shares.

    Each share keeps the plan's order, and has every round of its shapes.
    """
    sizes = Counter(_place(cell) for cell in plan if cell.role != "ceiling")
    loads, cards = [0] * count, {}
    for place, size in sizes.items():
        cards[place] = card = loads.index(min(loads))
        loads[card] += size
    shares: list[list[Cell]] = [[] for _ in range(count)]
    for cell in plan:
        # Every card's cells are measured against the ceilings, so the cards take turns.
        card = (cell.round - 1) % count if cell.role == "ceiling" else cards[_place(cell)]
        shares[card].append(cell)
    return shares


def _place(cell: Cell) -> tuple[str, str]:
    return cell.suite, cell.parts.shape
