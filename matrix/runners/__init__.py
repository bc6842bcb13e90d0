"""A runner makes an environment ready and starts workers in it."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from narrowbench.matrix.base import paths
from narrowbench.matrix.base.processes import Echo

# No faulty kernel raises these. Slurm warns of a time limit with one of the last two.
_FROM_OUTSIDE = (
    signal.SIGKILL,
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


@dataclass(frozen=True)
class HostGpu:
    uuid: str
    name: str
    capability: str
    cuda: tuple[int, int] | None = None  # The latest whose PTX its driver can compile.

    @property
    def label(self) -> str:
        """Give the start of the GPU's UUID, as `nvidia-smi -L` shows it."""
        return self.uuid[:12]


@dataclass(frozen=True)
class Launch:
    """Everything a worker touches. Paths are the host's."""

    stage: Path
    exchange: Path
    jit_cache: Path
    log: Path
    gpu: HostGpu | None
    prefix: Sequence[str] = ()  # A profiler's command. Only a local runner can use one.
    downloads: Mapping[str, Path] = field(default_factory=dict)  # Folders, by their variables.

    @property
    def variables(self) -> dict[str, str]:
        """Give the variables that a worker has under every runner."""
        # Where cores are busy, threads that spin as they wait make a CPU run many times slower.
        return {"PYTHONUNBUFFERED": "1"} | ({} if self.gpu else {"OMP_WAIT_POLICY": "PASSIVE"})


@dataclass(frozen=True)
class Installation:
    identity: str  # Changes whenever the installed bits may have.
    image_id: str | None = None
    downloads: Mapping[str, Path] = field(default_factory=dict)

    def jit_cache(self, gpu: HostGpu | None) -> Path:
        """Give the JIT cache's folder for this installation and GPU architecture.

        Vendors key their caches by version, so they would reuse binaries of another build.
        """
        architecture = f"sm{gpu.capability.replace('.', '')}" if gpu else "cpu"
        return paths.cache_root() / "jit" / f"{self.identity[:16]}-{architecture}"


@dataclass(frozen=True)
class Ending:
    status: int | None  # Negative for a signal, and None if the engine has forgotten it.

    def __str__(self) -> str:
        if self.status is None:
            return "an unknown exit status"
        if self.status < 0:
            return f"signal {-self.status}, {signal.strsignal(-self.status)}"
        return f"exit status {self.status}"

    @property
    def from_outside(self) -> bool:
        """Tell whether something outside the worker ended it.

        Engines and shells report a signal as 128 more.
        """
        return self.status is None or any(self.status in (-n, 128 + n) for n in _FROM_OUTSIDE)


class Worker(Protocol):
    def wait(self, seconds: float) -> Ending | None:
        """Say how the worker ended, or give None if it still runs after `seconds`."""

    def stop(self) -> None:
        """Kill it and whatever it started, and complete its log."""


class Runner(Protocol):
    kind: str

    def is_built(self) -> bool: ...

    def install(self, stage: Path, echo: Echo) -> Installation: ...

    def jit_cache_seen_by_worker(self, jit_cache: Path) -> str: ...

    def start(self, launch: Launch) -> Worker: ...


class Builder(Runner, Protocol):
    """A runner that makes its environment from the lock."""

    location: str  # An image's tag, or a path.

    def build(self, echo: Echo) -> str:
        """Make it, unless it exists. Give its ID."""

    def export_to(self, folder: Path, echo: Echo) -> None: ...

    def import_from(self, folder: Path, echo: Echo) -> None: ...
