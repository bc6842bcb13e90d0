"""Which cells share a worker, and in what order it takes them."""

import math
from collections.abc import Hashable, Iterable

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.operations import describe
from narrowbench.matrix.catalog.environments.vendors import Matrix


def batches(cells: Iterable[Cell], matrix: Matrix) -> list[list[Cell]]:
    """Group cells by worker.

    The built-in cells share one. Each of the user's kernels has its own.
    """
    cells = list(cells)
    if cells[0].is_server:  # They come one server at a time, and in their own order.
        return [cells]
    by_owner: dict[str | None, list[Cell]] = {}
    for cell in cells:
        by_owner.setdefault(cell.impl if matrix.is_users(cell) else None, []).append(cell)
    return [_smallest_first(own) for own in by_owner.values()]


def _smallest_first(cells: list[Cell]) -> list[Cell]:
    """Sort cells by size within each variant.

    A kernel is probed at the first cell that launches it. Rivals on one case stay together.
    """
    tables: dict[Hashable, int] = {}

    def place(cell: Cell) -> tuple[int, ...]:
        table = tables.setdefault((cell.suite, cell.op, cell.parts.variant), len(tables))
        first, *rest = map(int, cell.parts.sizes.values())
        if describe(cell.op).keeps_weights:
            return table, math.prod(rest), *rest, first
        return table, first * math.prod(rest)

    return sorted(cells, key=place)
