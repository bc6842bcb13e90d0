"""What every command does with its options and its errors."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from matrix.cli.options import RunnerKind, Texts
from matrix.errors import NarrowbenchError
from matrix.selection import Where
from reports.errors import ReportError


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (NarrowbenchError, ReportError, OSError) as error:
        print(f"narrowbench: {error}", file=sys.stderr)
        raise typer.Exit(getattr(error, "exit_status", 1)) from error


def where_of(
    out: Path | None, runner: RunnerKind, python: Texts, gpu: str | None, **rest: Any
) -> Where:
    return Where(
        out=out and out.expanduser(), runner=runner.value, pythons=python or [], gpu=gpu, **rest
    )
