"""Where a worker finds a user's counts of tokens for each expert."""

from pathlib import Path

from narrowbench.harness.records.job import USER_PACKAGE

# Under this one, every token takes the last expert, as where an engine fuses a shared one.
SHARED = "shared"
BUILT_IN = ("uniform", "skewed", SHARED)


def counts_file(routing: str) -> str:
    """Name a routing's file among the run's own files. It holds a JSON list."""
    return f"{routing}.routing.json"


def staged_counts(stage: Path, routing: str) -> Path:
    return stage / USER_PACKAGE / counts_file(routing)
