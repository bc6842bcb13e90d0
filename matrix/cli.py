"""The `narrowbench` command. Each command imports what it needs, so that --help is quick."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from matrix import __version__
from matrix.errors import NarrowbenchError, UsageError
from matrix.list_options import ListOptionsCommand
from matrix.selection import MAX_DIMENSION, Selection
from reports.errors import ReportError

app = typer.Typer(
    help="Checked, reproducible benchmarks of FP8, NVFP4 and MX GPU kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class RunnerKind(StrEnum):
    AUTO = "auto"
    DOCKER = "docker"
    VENV = "venv"
    EXISTING = "existing"


class DeviceKind(StrEnum):
    CUDA = "cuda"
    CPU = "cpu"


class Format(StrEnum):
    MARKDOWN = "md"
    CSV = "csv"
    JSON = "json"


Texts = list[str] | None
Envs = Annotated[Texts, Argument(metavar="[ENV]...", help="Default: each vendor's default pin.")]
Sizes = list[int] | None
RunnerChoice = Annotated[
    RunnerKind, Option(help="auto is docker if a GPU is needed and it can reach one, else venv.")
]
Pythons = Annotated[
    Texts, Option(metavar="[ENV=]PATH", help="Use this interpreter as it is. Repeatable.")
]
Baselines = Annotated[
    Texts, Option("--baseline", metavar="IMPL[@ENV]", help="Show speedups over this. Repeatable.")
]


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (NarrowbenchError, ReportError, OSError) as error:
        print(f"narrowbench: {error}", file=sys.stderr)
        raise typer.Exit(getattr(error, "exit_status", 1)) from error


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"narrowbench {__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command(cls=ListOptionsCommand)
def run(
    envs: Envs = None,
    suite: Annotated[Texts, Option(metavar="NAME", help="Only this suite. Repeatable.")] = None,
    quick: Annotated[bool, Option("--quick", help="Only each suite's quick shapes.")] = False,
    impl: Annotated[
        Texts, Option(metavar="GLOB", help="Only these implementations. Repeatable.")
    ] = None,
    shape: Annotated[
        Texts, Option(metavar="MxNxK|MxK", help="Replaces the suite's shapes. Repeatable.")
    ] = None,
    models: Annotated[
        Texts, Option(metavar="NAME...", help="Take the shapes from these models' weights.")
    ] = None,
    tp_sizes: Annotated[
        Sizes,
        Option(metavar="N...", min=1, max=MAX_DIMENSION, help="Tensor-parallel sizes. Default: 1."),
    ] = None,
    ms: Annotated[
        Sizes, Option("--m", metavar="N...", min=1, max=MAX_DIMENSION, help="Numbers of tokens.")
    ] = None,
    settings: Annotated[
        Texts, Option("--set", metavar="FIELD=VALUE", help="Such as scales=pow2. Repeatable.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Default: results/<date and time>.")
    ] = None,
    runner: RunnerChoice = RunnerKind.AUTO,
    python: Pythons = None,
    device: Annotated[DeviceKind, Option(help="cpu is for trying things out.")] = DeviceKind.CUDA,
    gpu: Annotated[
        str | None, Option(metavar="INDEX|UUID", help="Default: the first visible GPU.")
    ] = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="The limit for one cell, compiling included.")
    ] = 900,
    lift_gates: Annotated[
        bool, Option("--lift-gates", help="Try kernels on GPUs that they are not meant for.")
    ] = False,
    baseline: Baselines = None,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Print each cell, and the output of builds.")
    ] = False,
) -> None:
    """Check and time the kernels of each environment, then write one report."""
    from matrix.execute import RunOptions, execute

    with _plain_errors():
        if not timeout > 0:
            raise UsageError(f"--timeout must be more than 0, not {timeout:g}")
        if gpu is not None and device is DeviceKind.CPU:
            raise UsageError("--gpu contradicts --device cpu")
        selection = Selection(
            device=device.value,
            suites=suite or [],
            impls=impl or [],
            shapes=shape or [],
            models=models or [],
            tp_sizes=tp_sizes or [],
            ms=ms or [],
            settings=settings or [],
            quick=quick,
        )
        options = RunOptions(
            envs=envs or [],
            selection=selection,
            out=out and out.expanduser(),
            runner=runner.value,
            pythons=python or [],
            gpu=gpu,
            timeout_s=timeout,
            lift_gates=lift_gates,
            baselines=baseline or [],
            verbose=verbose,
        )
        raise typer.Exit(execute(options))


@app.command()
def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Results folders.")],
    formats: Annotated[
        list[Format] | None, Option("--format", help="Default: md. Repeatable with --out.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write report.<format> here, not to stdout.")
    ] = None,
    baseline: Baselines = None,
) -> None:
    """Collate stored results. This needs no GPU and no vendor library."""
    from reports.baselines import require_baselines
    from reports.load import load_results
    from reports.render import RENDERERS, write_reports

    with _plain_errors():
        names, baselines = [kind.value for kind in formats or [Format.MARKDOWN]], baseline or []
        if out is None and len(names) > 1:
            raise UsageError("several formats need --out")
        results = load_results(folders)
        require_baselines(baselines, results.measurements)
        for warning in results.warnings:
            print(f"narrowbench: {warning}", file=sys.stderr)
        if out is None:
            sys.stdout.buffer.write(RENDERERS[names[0]](results, baselines).encode())
            return
        for path in write_reports(results, names, out.expanduser(), baselines):
            print(f"Report: {path}", file=sys.stderr)


@app.command("list")
def list_matrix() -> None:
    """Show the environments, suites, models and implementations."""
    from matrix import terminal
    from matrix.config import load_matrix, load_suites
    from matrix.listing import listing

    with _plain_errors():
        terminal.show_tables(listing(load_matrix(), load_suites()))


@app.command()
def lock(
    envs: Annotated[Texts, Argument(metavar="[ENV]...", help="Default: every pin.")] = None,
    upgrade: Annotated[bool, Option("--upgrade", help="Take the newest dependencies.")] = False,
) -> None:
    """Resolve environments into hash locks."""
    from matrix.config import load_matrix
    from matrix.locks import write_lock

    with _plain_errors():
        matrix = load_matrix()
        for env in matrix.select(envs) if envs else matrix.environments():
            print(env.name, write_lock(env, upgrade=upgrade).digest)


@app.command()
def build(envs: Envs = None) -> None:
    """Build each environment's image, unless it exists for the present lock."""
    from matrix import terminal
    from matrix.config import load_matrix
    from matrix.locks import read_lock
    from matrix.runners import images

    with _plain_errors():
        wanted = [(env, read_lock(env)) for env in load_matrix().select(envs or [])]
        client = images.connect()
        for env, env_lock in wanted:
            image_id = images.ensure_image(client, env, env_lock, terminal.say)
            print(images.image_tag(env, env_lock), image_id)


@app.command()
def contract(
    envs: Annotated[Texts, Argument(metavar="[ENV]...", help="Default: every pin.")] = None,
    runner: RunnerChoice = RunnerKind.AUTO,
    python: Pythons = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Print the workers' logs.")] = False,
) -> None:
    """Check the adapters against the installed libraries. This needs no GPU."""
    from matrix.contract import check_contracts

    with _plain_errors():
        raise typer.Exit(check_contracts(envs or [], runner.value, python or [], verbose))


@app.command("formats")
def format_errors(
    inputs: Annotated[
        Texts,
        Argument(
            metavar="[INPUTS]...",
            help="gaussian, outliers or FILE.safetensors[:GLOB]. Default: the first two.",
        ),
    ] = None,
    runner: RunnerChoice = RunnerKind.AUTO,
    python: Pythons = None,
) -> None:
    """Show each format's error, with and without the Hadamard transform. This needs no GPU."""
    from matrix import terminal
    from matrix.format_errors import error_table

    with _plain_errors():
        terminal.show_tables([error_table(inputs or [], runner.value, python or [])])


def main(arguments: list[str]) -> int:
    """Run a command in this process, and give its exit status."""
    try:
        app(arguments, prog_name="narrowbench")
    except SystemExit as ending:
        return int(ending.code or 0)
    return 0
