"""Start servers side by side, and give them the GPU one at a time.

A held server has imported its engine and read its flags, but has not touched the GPU. All are that
far before one goes on, so none disturbs a timing.
"""

import time
from collections.abc import Callable, Iterator

from narrowbench.harness.records.cells import Cell
from narrowbench.matrix.base.errors import StoppedError
from narrowbench.matrix.execution.gpus import used_bytes
from narrowbench.matrix.execution.pool import WorkerPool, pool_size
from narrowbench.matrix.execution.supervisor import Context, Supervisor, server_key
from narrowbench.matrix.runners import HostGpu

Start = list[Cell]  # What one server measures.

_SLACK_BYTES = 256 << 20  # Less than a CUDA context takes.
FREEING_S, _POLL_S = 20.0, 0.1


class ServerStarts:
    def __init__(
        self,
        context: Context,
        supervisors: dict[str, Supervisor],
        pool: WorkerPool,
        gpu: HostGpu | None,
        likely: Callable[[], list[Start]],
    ) -> None:
        """Make this before any worker has started. `likely` gives the starts that may follow."""
        self._context, self._supervisors, self._pool = context, supervisors, pool
        self._gpu, self._likely, self._idle_bytes = gpu, likely, used_bytes(gpu)
        self._size = pool_size(context.compile_jobs, context.workers)

    def in_turn(self, starts: list[Start]) -> Iterator[Start]:
        """Give each start once the GPU is free for it."""
        for place, start in enumerate(starts):
            if not self._pool.counts()[server_key(start)]:
                self._pool.close()
                self._await_free_gpu()  # An engine may look at it while it reads its flags.
                self._hold([*starts[place:], *self._likely()])
            self._await_free_gpu()
            yield start

    def _hold(self, starts: list[Start]) -> None:
        distinct = list({server_key(start): start for start in starts}.values())[: self._size]
        if len(distinct) > 1:
            self._context.progress.echo(f"preparing {len(distinct)} servers side by side")
            for start in distinct:
                self._supervisors[start[0].env].prestart_server(start)
            self._pool.await_ready(self._context.stop)

    def _await_free_gpu(self) -> None:
        """Wait until the driver has freed the last worker's memory, which a cache is sized by.

        If it stays in use, a held server may have taken it, so from then on none is held.
        """
        deadline = time.monotonic() + FREEING_S
        while (used := used_bytes(self._gpu)) > self._idle_bytes + _SLACK_BYTES:
            if time.monotonic() > deadline:
                if not self._pool.counts().total():
                    self._idle_bytes = used  # Another program's.
                    return
                self._pool.close()
                self._size, deadline = 1, time.monotonic() + FREEING_S
            if self._context.stop.wait(_POLL_S):
                raise StoppedError
        self._idle_bytes = min(self._idle_bytes, used)  # An earlier command may just have ended.
