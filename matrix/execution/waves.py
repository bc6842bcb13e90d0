"""Which workers start together. A turn is one environment's cells in one round."""

import itertools
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter

from narrowbench.harness.records.cells import Cell
from narrowbench.matrix.execution.batches import batches
from narrowbench.matrix.execution.standby import Sleepers, wave_size
from narrowbench.matrix.execution.supervisor import Context, Supervisor

Turn = list[Cell]


class Waves:
    def __init__(
        self, context: Context, supervisors: dict[str, Supervisor], sleepers: Sleepers, cap: int
    ) -> None:
        self._context, self._supervisors, self._sleepers = context, supervisors, sleepers
        self._size, self._cap = wave_size(context.compile_jobs, context.workers), cap

    def turns(self, cells: list[Cell]) -> Iterator[Turn]:
        """Give each turn once the workers of its wave are asleep."""
        turns = [list(own) for _, own in itertools.groupby(cells, attrgetter("round", "env"))]
        for start in range(0, len(turns), self._size):
            wave = turns[start : start + self._size]
            self._start(wave, self._possible_later(turns))
            yield from wave

    def _possible_later(self, turns: list[Turn]) -> list[Turn]:
        """Room that is left goes to the extra rounds, which then need not wait for imports."""
        by_env = {turn[0].env: turn for turn in turns}
        built_in = [
            turn for turn in by_env.values() if not all(map(self._context.matrix.is_users, turn))
        ]
        return built_in * (self._cap - max(turn[0].round for turn in turns))

    def _start(self, wave: list[Turn], later: list[Turn]) -> None:
        matrix = self._context.matrix
        firsts = [batch[0] for turn in wave for batch in batches(turn, matrix)]
        users = list(filter(matrix.is_users, firsts))
        if not users and Counter(cell.env for cell in firsts) <= self._sleepers.counts():
            return
        self._sleepers.close()
        users = users[: self._size - len(wave)]
        turns = [*wave, *later][: self._size - len(users)]
        if (count := len(turns) + len(users)) > 1:
            self._context.progress.echo(f"starting {count} workers side by side")
            for turn in turns:
                self._supervisors[turn[0].env].start_ahead(turn)
            for cell in users:
                self._supervisors[cell.env].start_ahead_for_user()
            self._sleepers.await_quiet(self._context.stop)
