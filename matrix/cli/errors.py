"""Show a command's error as one line, with its exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from narrowbench.harness.records.text import harmless
from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import NarrowbenchError
from narrowbench.reports.results.errors import ReportError


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (NarrowbenchError, ReportError, OSError) as error:
        print(harmless(f"narrowbench: {error}{_about_the_cache(error)}"), file=sys.stderr)
        raise typer.Exit(getattr(error, "exit_status", 1)) from error


def _about_the_cache(error: Exception) -> str:
    if not (isinstance(error, OSError) and isinstance(error.filename, str | Path)):
        return ""
    file, cache = Path(error.filename), paths.cache_root()
    is_of_cache = file.is_relative_to(cache) or cache.is_relative_to(file)
    hint = f". narrowbench keeps its cache in {cache}; set NARROWBENCH_CACHE to a writable folder"
    return hint * is_of_cache
