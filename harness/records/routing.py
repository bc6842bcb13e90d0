"""Where a worker finds a user's counts of tokens for each expert."""

from pathlib import Path

from narrowbench.harness.records.job import USER_PACKAGE

BUILT_IN = ("uniform", "skewed")


def counts_file(routing: str) -> str:
    """Its name among the run's own files. It holds a JSON list."""
    return f"{routing}.routing.json"


def staged_counts(stage: Path, routing: str) -> Path:
    return stage / USER_PACKAGE / counts_file(routing)
