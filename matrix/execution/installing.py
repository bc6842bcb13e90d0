"""Make an environment ready: its wheels, and then the files that are pinned beside them."""

from dataclasses import dataclass, replace
from pathlib import Path

from narrowbench.harness.records.downloads import CUBINS, CUDA_COMPAT
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.processes import Echo
from narrowbench.matrix.catalog.environments.locks import Lock
from narrowbench.matrix.catalog.environments.vendors import Environment
from narrowbench.matrix.downloads import cubins, cuda_compat
from narrowbench.matrix.downloads.cubins import CubinSet
from narrowbench.matrix.execution.tasks import run_task
from narrowbench.matrix.runners import HostGpu, Installation, Runner


@dataclass(frozen=True)
class Downloads:
    """The files that one environment needs on this GPU, or with none given, on any."""

    env: Environment
    has_compat: bool
    cubin_sets: list[CubinSet]
    with_kernels: bool

    @classmethod
    def needed(
        cls, env: Environment, lock: Lock, runner: Runner, stage: Path, gpu: HostGpu | None
    ) -> "Downloads":
        sets = []
        if cubins.is_needed(lock):
            try:
                pins = run_task(runner, stage, "harness.worker.cubin_pins:read_pins", {}).records
                sets = [CubinSet(**pin) for pin in pins]
            except SetupError as error:
                terminal.warn(f"{env.name} has no list of FlashInfer's cubins: {error}")
        return cls(env, cuda_compat.is_needed(env, gpu), sets, cubins.needs_kernels(gpu))

    def fetch(self, echo: Echo) -> None:
        """Fetch what the cache lacks. Most kernels need none of it, so a failure is a warning."""
        try:
            if self.has_compat and not cuda_compat.package_file().exists():
                echo("fetching NVIDIA's forward-compatibility libraries, 41 MB")
            if self.has_compat:
                cuda_compat.fetch_package()
        except SetupError as error:
            terminal.warn(f"{self.env.name} needs a newer driver for Marlin: {error}")
        try:
            for own in self._missing_sets():
                echo(f"fetching FlashInfer's cubins for {self.env.name}")
                own.fetch(with_kernels=self.with_kernels)
        except SetupError as error:
            terminal.warn(f"{self.env.name} goes without FlashInfer's cubins: {error}")

    def folders(self) -> dict[str, Path]:
        """Give what the cache has whole, by the variable that a worker finds it under."""
        found = {}
        if self.has_compat and (libraries := cuda_compat.libraries()):
            found[CUDA_COMPAT] = libraries
        if self.cubin_sets and not self._missing_sets():
            found[CUBINS] = cubins.cubin_root()
        return found

    def files(self) -> list[Path]:
        package = [cuda_compat.package_file()] if self.has_compat else []
        return [
            *filter(Path.exists, package),
            *(x for own in self.cubin_sets for x in own.stored()),
        ]

    def _missing_sets(self) -> list[CubinSet]:
        return [
            own for own in self.cubin_sets if not own.is_present(with_kernels=self.with_kernels)
        ]


def install(
    env: Environment, lock: Lock, runner: Runner, stage: Path, gpu: HostGpu | None, echo: Echo
) -> Installation:
    """Install an environment for a run. A user's own interpreter gets only what the cache has."""
    installation = runner.install(stage, echo)
    if gpu is None:
        return installation
    downloads = Downloads.needed(env, lock, runner, stage, gpu)
    if runner.kind != "existing":
        downloads.fetch(echo)
    return replace(installation, downloads=downloads.folders())
