"""What is known of each layer and token count. The steps fill it in."""

from dataclasses import dataclass, field

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.tile_jobs import Described
from narrowbench.harness.records.tiles import Schedule, Tile
from narrowbench.matrix.commands.tune.evaluator import tokens_of
from narrowbench.reports.analysis.noise import Estimate, ratio_of

# A smaller gain is not worth a file that must be kept up with the engine.
_LEAST_SPEEDUP = 1.01


@dataclass
class Count:
    cell: Cell
    default: Tile
    grid: list[Tile]
    ranking: list[Tile] = field(default_factory=list)  # All that ran in the search, fastest first.
    best: Tile | None = None  # It has passed the whole check.
    # The median of each fresh process.
    default_us: list[float] = field(default_factory=list)
    best_us: list[float] = field(default_factory=list)
    span: tuple[int, int] | None = None  # The token counts for which `best` is written.

    @property
    def tokens(self) -> int:
        return tokens_of(self.cell)

    @property
    def speedup(self) -> Estimate | None:
        return ratio_of(self.default_us, self.best_us) if self.best and self.best_us else None

    @property
    def gains(self) -> bool:
        speedup = self.speedup
        interval = speedup.interval() if speedup else None
        return bool(speedup and interval and interval[0] > 1 and speedup.value >= _LEAST_SPEEDUP)


@dataclass
class TunedLayer:
    name: str
    found: Described  # Before tuning.
    counts: list[Count]

    @property
    def schedule(self) -> Schedule:
        schedule = self.found.schedule
        for count in self.counts:
            if count.best and count.span:
                schedule = schedule.with_tile(count.best, *count.span)
        return schedule
