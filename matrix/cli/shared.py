"""What every command does with its options and its errors."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from narrowbench.harness.records.text import harmless
from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import NarrowbenchError
from narrowbench.matrix.cli.options import Texts
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.reports.results.errors import ReportError

if TYPE_CHECKING:
    from narrowbench.matrix.execution.slurm import Cluster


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


def execution_options(
    out: Path | None,
    runner: str,
    python: Texts,
    gpu: str | None,
    seed: int | None = None,
    **rest: Any,
) -> ExecutionOptions:
    execution = ExecutionOptions(
        out=out and out.expanduser(), runner=runner, pythons=python or [], gpu=gpu, **rest
    )
    return execution if seed is None else replace(execution, seed=seed)


def cluster_of(is_asked: bool, **settings: Any) -> "Cluster | None":
    """Each --slurm-* option implies --slurm."""
    given = {name: value for name, value in settings.items() if value is not None}
    if not (is_asked or given):
        return None
    from narrowbench.matrix.execution.slurm import Cluster

    return Cluster(**given)
