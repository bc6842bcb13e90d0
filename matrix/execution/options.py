"""Where and how a plan runs."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from narrowbench.matrix.base.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions:
    """The options that say how a plan runs here, and change nothing in it."""

    out: Path | None = None
    resume: bool = False
    runner: str = "auto"
    pythons: list[str] = field(default_factory=list)
    gpu: str | None = None
    timeout_s: float = 900
    jobs: int | None = None
    verbose: bool = False
    # Of the check's values. Nobody can know it ahead, unless it is given for a replay.
    seed: int = field(default_factory=lambda: secrets.randbits(32))

    def __post_init__(self) -> None:
        if not self.timeout_s > 0:
            raise UsageError(f"--timeout must be more than 0, not {self.timeout_s:g}")
