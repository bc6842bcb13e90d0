"""The commands that prepare and examine environments."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from matrix.cli import options
from matrix.cli.options import (
    BuilderKind,
    RunnerKind,
)
from matrix.cli.shared import plain_errors, where_of


def list_matrix(matrix: options.OwnMatrix = None) -> None:
    """Show the environments, suites, models and implementations."""
    from matrix import terminal
    from matrix.config import load_suites
    from matrix.listing import listing
    from matrix.user_matrix import open_matrix

    with plain_errors():
        terminal.show_tables(listing(open_matrix(matrix), load_suites()))


def doctor(
    envs: options.Envs = None,
    matrix: options.OwnMatrix = None,
    runner: options.RunnerChoice = RunnerKind.AUTO,
    python: options.Pythons = None,
    gpu: options.Gpu = None,
) -> None:
    """Check this machine for what would stop or spoil a run, and name each fix."""
    from matrix.doctor import examine
    from matrix.user_matrix import open_matrix

    with plain_errors():
        pins, where = open_matrix(matrix), where_of(None, runner, python, gpu)
        raise typer.Exit(examine(pins, pins.select(envs or [], own_builds=True), where))


def lock(
    envs: options.Pins = None,
    matrix: options.OwnMatrix = None,
    upgrade: Annotated[bool, Option("--upgrade", help="Take the newest dependencies.")] = False,
) -> None:
    """Resolve environments into hash locks. With --matrix, only the pins of that file."""
    from matrix.locks import write_lock
    from matrix.user_matrix import lockable, open_matrix

    with plain_errors():
        for env in lockable(open_matrix(matrix), envs or []):
            print(env.name, write_lock(env, upgrade=upgrade).digest)


def build(
    envs: options.Envs = None,
    matrix: options.OwnMatrix = None,
    runner: options.BuilderChoice = BuilderKind.DOCKER,
) -> None:
    """Build each environment, unless it exists for the present lock."""
    from matrix import terminal
    from matrix.locks import read_lock
    from matrix.runners.choice import builder
    from matrix.user_matrix import open_matrix

    with plain_errors():
        locks = {env.name: read_lock(env) for env in open_matrix(matrix).select(envs or [])}
        for each in [builder(runner.value, name, env_lock) for name, env_lock in locks.items()]:
            print(each.location, each.build(terminal.say))


def export(
    out: Annotated[Path, Option(metavar="DIR", help="Gets a folder for each environment.")],
    envs: options.Envs = None,
    matrix: options.OwnMatrix = None,
    runner: options.BuilderChoice = BuilderKind.VENV,
) -> None:
    """Save environments, as wheels or images, for a host with no network."""
    from matrix.offline import export_environments
    from matrix.user_matrix import open_matrix

    with plain_errors():
        export_environments(open_matrix(matrix).select(envs or []), runner.value, out.expanduser())


def import_environments(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="From `narrowbench export`.")],
    matrix: options.OwnMatrix = None,
) -> None:
    """Verify exported environments, and install them without a network."""
    from matrix import offline
    from matrix.user_matrix import open_matrix

    with plain_errors():
        offline.import_environments(open_matrix(matrix), [path.expanduser() for path in folders])


def contract(
    envs: options.Pins = None,
    matrix: options.OwnMatrix = None,
    runner: options.RunnerChoice = RunnerKind.AUTO,
    python: options.Pythons = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Print the workers' logs.")] = False,
) -> None:
    """Check the adapters against the installed libraries. This needs no GPU."""
    from matrix.contract import check_contracts
    from matrix.user_matrix import open_matrix

    with plain_errors():
        pins = open_matrix(matrix)
        raise typer.Exit(check_contracts(pins, envs or [], runner.value, python or [], verbose))
