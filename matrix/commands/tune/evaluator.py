"""Put tiles to a worker. One that fails anywhere, in any way, is out everywhere."""

from collections.abc import Iterable
from dataclasses import dataclass

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.results import Status
from narrowbench.harness.records.text import without_middle
from narrowbench.harness.records.tile_jobs import (
    Attempt,
    Compile,
    Compiled,
    Depth,
    Describe,
    Described,
    TileOutcome,
    TileTrial,
)
from narrowbench.harness.records.tiles import Tile
from narrowbench.matrix.base.errors import NarrowbenchError
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.commands.tune.workers import TileWorkers

_REASON_LIMIT = 600


@dataclass(frozen=True)
class Rejection:
    tile: Tile
    tokens: int
    status: Status
    reason: str


def tokens_of(cell: Cell) -> int:
    return int(cell.case["m"])


class TileEvaluator:
    def __init__(self, workers: TileWorkers) -> None:
        self.workers = workers
        self.rejected: dict[Tile, Rejection] = {}

    def describe(self, cell: Cell) -> Described:
        answer = self.workers.ask(Describe(cell))
        if not isinstance(answer, Described):
            reason = _presentable(getattr(answer, "reason", None))
            raise NarrowbenchError(f"{cell.impl} cannot run {cell.parts.label}: {reason}")
        return answer

    def compile(self, trials: Iterable[TileTrial], *, with_probes: bool = False) -> None:
        """Compile the trials' tiles, and reject those that fail.

        If this fails as a whole, each tile compiles in its turn.
        """
        open_trials = [trial for trial in trials if trial.tile not in self.rejected]
        answer = self.workers.ask(Compile(open_trials, with_probes)) if open_trials else None
        if isinstance(answer, Compiled):
            for trial, fault in zip(open_trials, answer.faults, strict=True):
                if fault:
                    self._reject(trial, "error", f"it does not compile: {fault}")

    def attempt(self, trial: TileTrial, depth: Depth, samples: int = 1) -> TileOutcome | None:
        """Try a tile in a worker, and give its outcome. If it fails, reject it and give None."""
        if trial.tile in self.rejected:
            return None
        outcome = self.workers.ask(Attempt(trial, depth, samples))
        assert isinstance(outcome, TileOutcome)
        if outcome.status != "ok":
            self._reject(trial, outcome.status, outcome.reason)
        return outcome if outcome.status == "ok" else None

    def _reject(self, trial: TileTrial, status: Status, reason: str | None) -> None:
        cell, reason = trial.cell, _presentable(reason)
        if trial.tile is None:
            raise NarrowbenchError(
                f"nothing is written, since the engine's own tile fails at {cell.parts.label}: "
                f"{status}: {reason}"
            )
        self.rejected.setdefault(trial.tile, Rejection(trial.tile, tokens_of(cell), status, reason))


def _presentable(reason: str | None) -> str:
    return without_middle(scrub(reason or "no reason was given"), _REASON_LIMIT)
