"""The commands that prepare and examine environments."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from narrowbench.matrix.cli import options
from narrowbench.matrix.cli.errors import plain_errors
from narrowbench.matrix.cli.option_groups import execution_options

if TYPE_CHECKING:
    from narrowbench.matrix.catalog.environments.vendors import Matrix


def _matrix_with(names: options.Texts, file: Path | None) -> "Matrix":
    from narrowbench.matrix.catalog.environments.releases import with_releases
    from narrowbench.matrix.catalog.environments.user_matrix import open_matrix

    return with_releases(open_matrix(file), names or [])


def list_matrix(matrix: options.OwnMatrix = None) -> None:
    """Show the environments, suites, models and implementations."""
    from narrowbench.matrix.base import terminal
    from narrowbench.matrix.catalog.environments.user_matrix import open_matrix
    from narrowbench.matrix.catalog.suites import load_suites
    from narrowbench.matrix.commands.listing import listing

    with plain_errors():
        terminal.show_tables(listing(open_matrix(matrix), load_suites()))


def outdated(
    matrix: options.OwnMatrix = None,
    form: Annotated[Literal["text", "json"], Option("--format", help="For stdout.")] = "text",
) -> None:
    """List each vendor's default beside the newest release on the package index."""
    from narrowbench.matrix.catalog.environments.user_matrix import open_matrix
    from narrowbench.matrix.commands.outdated import show_outdated

    with plain_errors():
        raise typer.Exit(show_outdated(open_matrix(matrix), form))


def doctor(
    envs: options.Envs = None,
    matrix: options.OwnMatrix = None,
    runner: options.RunnerChoice = "auto",
    python: options.Pythons = None,
    gpu: options.Gpu = None,
) -> None:
    """Check this machine for what would stop or spoil a run, and name each fix."""
    from narrowbench.matrix.commands.doctor import examine

    with plain_errors():
        pins, execution = (
            _matrix_with(envs, matrix),
            execution_options(runner=runner, python=python, gpu=gpu),
        )
        raise typer.Exit(examine(pins, pins.select(envs or [], own_builds=True), execution))


def lock(
    envs: options.Pins = None,
    matrix: options.OwnMatrix = None,
    upgrade: Annotated[bool, Option("--upgrade", help="Take the newest dependencies.")] = False,
) -> None:
    """Resolve environments into hash locks. With --matrix, only the pins of that file."""
    from narrowbench.matrix.catalog.environments.user_matrix import open_matrix
    from narrowbench.matrix.commands import lock as command

    with plain_errors():
        command.lock(open_matrix(matrix), envs or [], upgrade=upgrade)


def build(
    envs: options.Envs = None,
    matrix: options.OwnMatrix = None,
    runner: options.BuilderChoice = "docker",
) -> None:
    """Build each environment, unless it exists for the present lock."""
    from narrowbench.matrix.commands import build as command

    with plain_errors():
        command.build(_matrix_with(envs, matrix).select(envs or []), runner)


def export(
    out: Annotated[Path, Option(metavar="DIR", help="Gets a folder for each environment.")],
    envs: options.Envs = None,
    matrix: options.OwnMatrix = None,
    runner: options.BuilderChoice = "venv",
) -> None:
    """Save environments, as wheels or images, for a host with no network."""
    from narrowbench.matrix.commands.offline import export_environments

    with plain_errors():
        export_environments(_matrix_with(envs, matrix).select(envs or []), runner, out.expanduser())


def import_environments(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="From `narrowbench export`.")],
    matrix: options.OwnMatrix = None,
) -> None:
    """Verify exported environments, and install them without a network."""
    from narrowbench.matrix.catalog.environments.user_matrix import open_matrix
    from narrowbench.matrix.commands import offline

    with plain_errors():
        offline.import_environments(open_matrix(matrix), [path.expanduser() for path in folders])


def contract(
    envs: options.Pins = None,
    matrix: options.OwnMatrix = None,
    runner: options.RunnerChoice = "auto",
    python: options.Pythons = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Print the workers' logs.")] = False,
) -> None:
    """Check the adapters against the installed libraries. This needs no GPU."""
    from narrowbench.matrix.commands.contract import check_contracts

    with plain_errors():
        pins = _matrix_with(envs, matrix)
        raise typer.Exit(check_contracts(pins, envs or [], runner, python or [], verbose))
