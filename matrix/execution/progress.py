"""The progress of a run."""

import statistics
import threading
from types import TracebackType

from rich import progress
from rich.console import Console

from narrowbench.harness.records.results import FAILURES, Measurement

# With markup off, brackets in an error message stay text.
_stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class RunProgress:
    """A bar on a terminal. A log gets a line at each tenth of the run instead."""

    def __init__(self, total: int, *, verbose: bool) -> None:
        self._total, self._done, self._verbose = total, 0, verbose
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=_stderr,
            transient=True,
            disable=not _stderr.is_terminal,
        )
        self._turn = threading.Lock()
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> None:
        self._bar.start()

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._bar.stop()

    def begin(self, env: str, place: str) -> None:
        _stderr.print(f"{env}: {place}")
        self._describe(env)

    def extend(self, cells: int) -> None:
        with self._turn:
            self._total += cells
            self._bar.update(self._task, total=self._total)

    def compiling(self, done: int, total: int) -> None:
        self.echo(f"compiling ahead: {done} of {total} cells")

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
            _stderr.print(f"[{self._done}/{self._total}] {cell}: {row.status}")

    def _describe(self, text: str) -> None:
        self._bar.update(self._task, description=text[: max(20, _stderr.width - 42)])
