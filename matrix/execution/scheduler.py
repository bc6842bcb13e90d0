"""Decide which of a run's workers start together. A turn is one environment's cells in a round."""

import itertools
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

from narrowbench.harness.records.cells import Cell
from narrowbench.matrix.execution.batches import batches
from narrowbench.matrix.execution.pool import WorkerPool, pool_size
from narrowbench.matrix.execution.server_starts import ServerStarts
from narrowbench.matrix.execution.supervisor import Context, Supervisor

Turn = list[Cell]


class Scheduler:
    def __init__(
        self,
        context: Context,
        supervisors: dict[str, Supervisor],
        pool: WorkerPool,
        cap: int,
        servers: ServerStarts,
    ) -> None:
        self._context, self._supervisors, self._pool = context, supervisors, pool
        self._servers = servers
        self._size, self._cap = pool_size(context.compile_jobs, context.workers), cap

    def turns(self, cells: list[Cell]) -> Iterator[Turn]:
        """Give each turn once the workers that start with it are ready."""
        turns = [list(own) for _, own in itertools.groupby(cells, attrgetter("round", "env"))]
        if cells and cells[0].is_server:
            yield from self._servers.in_turn(turns)
            return
        for start in range(0, len(turns), self._size):
            together = turns[start : start + self._size]
            self._start(together, self._possible_later(turns))
            yield from together

    def _possible_later(self, turns: list[Turn]) -> list[Turn]:
        """Give the extra rounds that may follow. Spare workers can start for those too."""
        by_env = {turn[0].env: turn for turn in turns}
        built_in = [
            turn for turn in by_env.values() if not all(map(self._context.matrix.is_users, turn))
        ]
        return built_in * (self._cap - max(turn[0].round for turn in turns))

    def _start(self, together: list[Turn], later: list[Turn]) -> None:
        matrix = self._context.matrix
        firsts = [batch[0] for turn in together for batch in batches(turn, matrix)]
        users = list(filter(matrix.is_users, firsts))
        if not users and Counter(cell.env for cell in firsts) <= self._pool.counts():
            return
        self._pool.close()
        users = users[: self._size - len(together)]
        turns = [*together, *later][: self._size - len(users)]
        if (count := len(turns) + len(users)) > 1:
            self._context.progress.echo(f"starting {count} workers side by side")
            for turn in turns:
                self._supervisors[turn[0].env].prestart(turn)
            for cell in users:
                self._supervisors[cell.env].prestart_for_user()
            self._precompile([cell for turn in together for cell in turn])
            self._pool.await_ready(self._context.stop)

    def _precompile(self, cells: list[Cell]) -> None:
        """Compile while the held workers import. One that is not held compiles as it starts.

        Environments compile side by side, as one slow module leaves cores idle.
        """
        by_env = {
            name: own
            for name, supervisor in self._supervisors.items()
            if (own := supervisor.uncompiled(cell for cell in cells if cell.env == name))
        }
        # Each needs two cores, or it would start no helper.
        if by_env and self._size >= 2 * len(by_env):
            with ThreadPoolExecutor(len(by_env)) as threads:
                compilers = [
                    threads.submit(self._supervisors[name].precompile, own, len(by_env))
                    for name, own in by_env.items()
                ]
                for compiler in compilers:
                    compiler.result()
            self._context.progress.compiled()
