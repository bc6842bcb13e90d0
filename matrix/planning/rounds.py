"""Repeat a plan, so that no environment and no implementation always goes first."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.results import MOST_MEASUREMENTS
from narrowbench.matrix.base.errors import UsageError

_Item = TypeVar("_Item")


def in_rounds(cells: list[Cell], rounds: int) -> list[Cell]:
    """Each round goes through every environment. Rivals on one case stay together."""
    require_room(len(cells) * rounds)
    envs = [list(own) for _, own in itertools.groupby(cells, lambda cell: cell.env)]
    return [
        replace(cell, round=turn + 1)
        for turn in range(rounds)
        for own in _rotated(envs, turn)
        for _, rivals in itertools.groupby(own, lambda cell: (cell.suite, cell.op, cell.case))
        for cell in _rotated(rivals, turn)
    ]


def require_room(measurements: int) -> None:
    if measurements > MOST_MEASUREMENTS:
        raise UsageError(
            f"these options give {measurements} measurements or more; the limit is "
            f"{MOST_MEASUREMENTS}"
        )


def _rotated(items: Iterable[_Item], turn: int) -> list[_Item]:
    listed = list(items)
    return listed[turn % len(listed) :] + listed[: turn % len(listed)]
