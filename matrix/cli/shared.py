"""What every command does with its options and its errors."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from narrowbench.matrix.base.errors import NarrowbenchError
from narrowbench.matrix.cli.options import Texts
from narrowbench.matrix.execution.where import Where
from narrowbench.reports.results.errors import ReportError


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (NarrowbenchError, ReportError, OSError) as error:
        print(f"narrowbench: {error}", file=sys.stderr)
        raise typer.Exit(getattr(error, "exit_status", 1)) from error


def where_of(out: Path | None, runner: str, python: Texts, gpu: str | None, **rest: Any) -> Where:
    return Where(out=out and out.expanduser(), runner=runner, pythons=python or [], gpu=gpu, **rest)
