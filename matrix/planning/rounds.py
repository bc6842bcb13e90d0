"""Repeat a plan, so that no environment and no implementation always goes first."""

import itertools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

from narrowbench.harness.records.cells import Cell, Device
from narrowbench.harness.records.results import MOST_MEASUREMENTS
from narrowbench.matrix.base.errors import UsageError
from narrowbench.reports.analysis import noise

# Each costs a process for every environment that still has a noisy cell.
_EXTRA_ROUNDS = 3

_Item = TypeVar("_Item")
# The time of each finished round, by its cell's key. None if it was not ok.
Times = Mapping[Hashable, float | None]


class RoundPolicy(Protocol):
    """Decides which cells get more rounds than the plan has."""

    @property
    def label(self) -> tuple[str, str]:
        """Say what one such cell is called, and what several are."""

    def next_cells(self, share: list[Cell], times: Times, folder: Path) -> list[Cell]:
        """Give the cells to run once this share of the plan is done. If none, it is over."""

    def lacking(self, share: list[Cell], times: Times, folder: Path) -> list[Cell]:
        """Give the cells that the share is known to lack. More rounds may follow from them."""

    def environments(self, plan: list[Cell], lacking: list[Cell]) -> set[str]:
        """Give the environments that may still have to run."""


@dataclass(frozen=True)
class NoisyRounds:
    """Gives a cell more rounds while its time is noisy."""

    cap: int
    label = ("noisy cell", "noisy cells")

    def next_cells(self, share: list[Cell], times: Times, folder: Path) -> list[Cell]:
        return extra_round(share, times, self.cap)

    def lacking(self, share: list[Cell], times: Times, folder: Path) -> list[Cell]:
        return [cell for cell in share if cell.key not in times] + _noisy(share, times, self.cap)

    def environments(self, plan: list[Cell], lacking: list[Cell]) -> set[str]:
        return {cell.env for cell in lacking}


def in_rounds(cells: list[Cell], rounds: int) -> list[Cell]:
    """Repeat the cells for each round.

    Each round goes through every environment. Rivals on one case stay together.
    """
    require_within_limit(len(cells) * rounds)
    return [cell for number in range(1, rounds + 1) for cell in as_round(cells, number)]


def choose_cap(rounds: int, asked: int | None, device: Device) -> int:
    """Give the most rounds that a noisy cell may get."""
    if asked is None:
        # One round shows no noise. A CPU's times are nearly all noisy, and tell nothing anyway.
        return rounds + _EXTRA_ROUNDS if rounds > 1 and device != "cpu" else rounds
    if asked < rounds:
        raise UsageError(f"--max-rounds {asked} is less than --rounds {rounds}")
    if rounds == 1 < asked:
        raise UsageError("--max-rounds needs --rounds 2 or more, since one round shows no noise")
    return asked


def extra_round(share: list[Cell], times: Times, cap: int) -> list[Cell]:
    """Give the cells of the next extra round, if there is one."""
    if not (noisy := _noisy(share, times, cap)):
        return []
    number = min(cell.round for cell in noisy)
    return as_round([cell for cell in noisy if cell.round == number], number)


def _noisy(share: list[Cell], times: Times, cap: int) -> list[Cell]:
    """Give the next round of each cell that has had its planned ones, and is still too noisy.

    It follows from each cell's own stored rounds. So a resumed run goes on where it stopped, and no
    GPU waits for another. Only contenders can fail a gate, so only they are worth the time.
    """
    planned = max((cell.round for cell in share), default=cap)
    if planned >= cap:
        return []
    cells = (cell for cell in share if cell.round == 1 and cell.role == "contender")
    noisy = []
    for cell in cells:
        keys = ((*cell.key[:-1], number) for number in range(1, cap + 1))
        own = [times[key] for key in itertools.takewhile(times.__contains__, keys)]
        timed = [time for time in own if time is not None]
        if planned <= len(timed) == len(own) < cap and noise.is_noisy(timed):
            noisy.append(replace(cell, round=len(own) + 1))
    return noisy


def as_round(cells: list[Cell], number: int) -> list[Cell]:
    envs = [list(own) for _, own in itertools.groupby(cells, lambda cell: cell.env)]
    return [
        replace(cell, round=number)
        for own in _rotated(envs, number - 1)
        for _, rivals in itertools.groupby(own, lambda cell: (cell.suite, cell.op, cell.case))
        for cell in _rotated(rivals, number - 1)
    ]


def require_within_limit(measurements: int) -> None:
    if measurements > MOST_MEASUREMENTS:
        raise UsageError(
            f"these options give {measurements} measurements or more; the limit is "
            f"{MOST_MEASUREMENTS}"
        )


def _rotated(items: Iterable[_Item], turn: int) -> list[_Item]:
    listed = list(items)
    return listed[turn % len(listed) :] + listed[: turn % len(listed)]
