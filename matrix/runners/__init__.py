"""A runner makes an environment ready and starts workers in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from matrix import paths
from matrix.commands import Echo
from matrix.gpus import HostGpu


@dataclass(frozen=True)
class Launch:
    """Everything a worker touches. Paths are the host's."""

    stage: Path
    exchange: Path
    jit_cache: Path
    log: Path
    gpu: HostGpu | None
    prefix: Sequence[str] = ()  # A profiler's command. Only a local runner can use one.


@dataclass(frozen=True)
class Installation:
    identity: str  # Changes whenever the installed bits may have.
    image_id: str | None = None

    def jit_cache(self, gpu: HostGpu | None) -> Path:
        """Vendors key their caches by version, so they would reuse binaries of another build."""
        architecture = f"sm{gpu.capability.replace('.', '')}" if gpu else "cpu"
        return paths.cache_root() / "jit" / f"{self.identity[:16]}-{architecture}"


class Worker(Protocol):
    def wait(self, seconds: float) -> str | None:
        """Say how the worker ended, or give None if it still runs after `seconds`."""

    def stop(self) -> None:
        """Kill it and whatever it started, and complete its log."""


class Runner(Protocol):
    kind: str

    def install(self, stage: Path, echo: Echo) -> Installation: ...

    def jit_cache_seen_by_worker(self, jit_cache: Path) -> str: ...

    def start(self, launch: Launch) -> Worker: ...
