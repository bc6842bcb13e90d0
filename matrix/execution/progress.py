"""The progress of a run."""

import statistics
import threading
import time
from collections.abc import Callable
from types import TracebackType

from rich import progress
from rich.console import Console

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.results import FAILURES, Measurement
from narrowbench.matrix.execution import duration

# With markup off, brackets in an error message stay text.
_stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
# The usual pace counts as this many seconds of the run's own, so the first cells do not sway it.
_USUAL_PACE_S = 20.0


class RunProgress:
    """A bar on a terminal. A log gets a line at each tenth of the run instead."""

    def __init__(self, total: int, *, verbose: bool) -> None:
        self._total, self._done, self._verbose = total, 0, verbose
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[left]}", markup=False),
            progress.TextColumn("{task.description}", markup=False),
            console=_stderr,
            transient=True,
            disable=not _stderr.is_terminal,
        )
        self._turn = threading.Lock()
        self._task = self._bar.add_task("", total=total, left="")
        self._cost_s: Callable[[Cell], float] = lambda cell: 0.0
        # What the cells were expected to take, and what the finished ones really took.
        self._planned_s = self._done_s = self._spent_s = 0.0
        self._compiled_by, self._lanes = 0.0, 1
        self._compiling_tenths: dict[str, int] = {}
        self._servers: list[duration.ServerTime] = []

    def expect_servers(self, starts: list[duration.ServerTime]) -> None:
        """Count these starts in the time left, until `extend` brings real ones in their place."""
        self._servers = starts

    def expect(
        self, cells: list[Cell], cost_s: Callable[[Cell], float], compiling_s: float, lanes: int
    ) -> None:
        """Say how long the run will take, and from now on show the time left."""
        self._cost_s, self._planned_s, self._lanes = cost_s, sum(map(cost_s, cells)), lanes
        self._compiled_by = time.monotonic() + compiling_s
        line = f"This will take {duration.in_words(duration.START_S + self._left_s())}"
        compiling_s += sum(start.compiling_s for start in self._servers)
        if compiling_s > duration.START_S:
            line += f", of which compiling takes {duration.in_words(compiling_s)}, once"
        _stderr.print(f"{line}.")

    def _left_s(self) -> float:
        pace = (self._spent_s + _USUAL_PACE_S) / (self._done_s + _USUAL_PACE_S)
        compiling_s = max(0.0, self._compiled_by - time.monotonic())
        cells_s = pace * (self._planned_s - self._done_s) / self._lanes
        return compiling_s + cells_s + sum(map(sum, self._servers))

    def _left(self) -> str:
        return f"{duration.in_words(self._left_s())} left" if self._planned_s else ""

    def compiled(self) -> None:
        self._compiled_by = 0.0

    def __enter__(self) -> None:
        self._bar.start()

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._bar.stop()

    def begin(self, env: str, place: str) -> None:
        _stderr.print(f"{env}: {place}")
        self._describe(env)

    def extend(self, cells: list[Cell]) -> None:
        with self._turn:
            del self._servers[: any(cell.is_server for cell in cells)]
            for cell in cells:
                self._total, self._planned_s = self._total + 1, self._planned_s + self._cost_s(cell)
            self._bar.update(self._task, total=self._total)

    def compiling(self, env: str, done: int, total: int) -> None:
        line, tenth = f"{env}: compiled {done} of {total} cells", 10 * done // max(1, total)
        self.echo(line)
        if not (_stderr.is_terminal or self._verbose) and tenth > self._compiling_tenths.get(
            env, 0
        ):
            _stderr.print(", ".join(filter(None, [line, self._left()])))
        self._compiling_tenths[env] = tenth

    def echo(self, line: str) -> None:
        """Show a line from an installer or an image build."""
        if self._verbose:
            _stderr.print(line)
        self._describe(line)

    def advance(self, row: Measurement) -> None:
        with self._turn:
            self._advance(row)

    def _advance(self, row: Measurement) -> None:
        self._done += 1
        self._done_s += self._cost_s(row)
        self._spent_s += row.wall_s or 0
        cell = f"{row.impl} {row.parts.label}"
        self._bar.advance(self._task)
        self._describe(cell)
        # An environment that cannot start is reported once, not for each of its cells.
        if self._verbose or (row.status in FAILURES and row.process):
            outcome = row.reason or f"{statistics.median(row.samples_us):.1f} µs"
            _stderr.print(
                f"[{self._done}/{self._total}] {cell}: {row.status}: {outcome.splitlines()[0]}"
            )
        elif not _stderr.is_terminal and self._done * 10 % self._total < 10:
            line = f"[{self._done}/{self._total}] {cell}: {row.status}"
            _stderr.print(", ".join(filter(None, [line, self._left()])))

    def _describe(self, text: str) -> None:
        left = self._left()
        room = max(20, _stderr.width - 43 - len(left))
        self._bar.update(self._task, description=text[:room], left=left)
