"""The `narrowbench` command. Each command imports what it needs, so that --help is quick."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from matrix import __version__, options
from matrix.errors import NarrowbenchError
from matrix.list_options import ListOptionsCommand
from matrix.options import (
    MOST_ROUNDS,
    CacheKind,
    DeviceKind,
    Form,
    Format,
    PowerKind,
    Profiler,
    RunnerKind,
    Texts,
    TimerKind,
)
from matrix.selection import Selection, Where
from reports.errors import ReportError

app = typer.Typer(
    help="Checked, reproducible benchmarks of FP8, NVFP4 and MX GPU kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (NarrowbenchError, ReportError, OSError) as error:
        print(f"narrowbench: {error}", file=sys.stderr)
        raise typer.Exit(getattr(error, "exit_status", 1)) from error


def _where(
    out: Path | None, runner: RunnerKind, python: Texts, gpu: str | None, **rest: Any
) -> Where:
    return Where(
        out=out and out.expanduser(), runner=runner.value, pythons=python or [], gpu=gpu, **rest
    )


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
    envs: options.Envs = None,
    suites: options.Suites = None,
    quick: Annotated[bool, Option("--quick", help="Only each suite's quick shapes.")] = False,
    impls: options.Impls = None,
    shapes: options.Shapes = None,
    shape_files: Annotated[
        list[Path] | None,
        Option("--shapes", metavar="FILE", help="CSV, TSV or JSON with m, n and k. Repeatable."),
    ] = None,
    models: options.Models = None,
    tp_sizes: options.TpSizes = None,
    ms: options.Tokens = None,
    settings: options.Settings = None,
    rounds: Annotated[
        int, Option(metavar="N", min=1, max=MOST_ROUNDS, help="Fresh processes for each cell.")
    ] = 1,
    timer: Annotated[TimerKind | None, Option(help="Default: trace.")] = None,
    cache: Annotated[CacheKind | None, Option(help="Default: cold, if the timer can.")] = None,
    power: Annotated[PowerKind | None, Option(help="Default: burst.")] = None,
    out: options.Out = None,
    runner: options.RunnerChoice = RunnerKind.AUTO,
    python: options.Pythons = None,
    device: options.DeviceChoice = DeviceKind.CUDA,
    gpu: options.Gpu = None,
    timeout: options.Timeout = 900,
    jobs: options.Jobs = None,
    lift_gates: Annotated[
        bool, Option("--lift-gates", help="Try kernels on GPUs that they are not meant for.")
    ] = False,
    baseline: options.Baselines = None,
    verbose: options.Verbose = False,
) -> None:
    """Check and time the kernels of each environment, then write one report."""
    from matrix import run as command
    from matrix.methods import choose_method
    from matrix.shape_files import read_shapes

    with _plain_errors():
        where = _where(out, runner, python, gpu, timeout_s=timeout, jobs=jobs, verbose=verbose)
        selection = Selection(
            device=device.value,
            suites=suites or [],
            impls=impls or [],
            shapes=[
                *(shapes or []),
                *(s for f in shape_files or [] for s in read_shapes(f.expanduser())),
            ],
            models=models or [],
            tp_sizes=tp_sizes or [],
            ms=ms or [],
            settings=settings or [],
            quick=quick,
        )
        method = choose_method(
            device.value, *(kind and kind.value for kind in (timer, cache, power))
        )
        order = command.make_order(envs or [], selection, method, rounds, lift_gates=lift_gates)
        raise typer.Exit(command.run(order, where, baseline or []))


@app.command(cls=ListOptionsCommand)
def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Results folders.")],
    formats: Annotated[
        list[Format] | None, Option("--format", help="Default: md. Repeatable with --out.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write report.<format> here, not to stdout.")
    ] = None,
    baseline: options.Baselines = None,
    models: options.Models = None,
    tp_sizes: options.TpSizes = None,
) -> None:
    """Collate stored results. This needs no GPU and no vendor library."""
    from matrix import reporting

    with _plain_errors():
        names = [kind.value for kind in formats or [Format.MARKDOWN]]
        reporting.report(folders, names, out, baseline or [], models or [], tp_sizes or [])


@app.command()
def compare(
    old: Annotated[str, Argument(metavar="OLD", help="DIR, or DIR@ENV for one environment.")],
    new: Annotated[str, Argument(metavar="NEW", help="The same.")],
    threshold: options.Threshold = 3,
    form: options.FormChoice = Form.TEXT,
) -> None:
    """Judge each cell as faster, slower or the same, and fail on a regression."""
    from matrix.judging import show_comparison
    from reports import compare as gate
    from reports.compare.sides import open_side

    with _plain_errors():
        fraction = gate.require_threshold(threshold)
        comparison = gate.compare(open_side(old), open_side(new), fraction)
        raise typer.Exit(show_comparison(comparison, gate.as_gate(comparison), form.value))


@app.command()
def reproduce(
    folder: Annotated[Path, Argument(metavar="DIR", help="The results to repeat.")],
    rounds: Annotated[
        int | None,
        Option(metavar="N", min=1, max=MOST_ROUNDS, help="Default: as stored, or 3 if that is 1."),
    ] = None,
    threshold: options.Threshold = 5,
    inputs: Annotated[
        Texts, Option(metavar="FILE", help="A safetensors file that the run used. Repeatable.")
    ] = None,
    form: options.FormChoice = Form.TEXT,
    out: options.Out = None,
    runner: options.RunnerChoice = RunnerKind.AUTO,
    python: options.Pythons = None,
    gpu: options.Gpu = None,
    timeout: options.Timeout = 900,
    jobs: options.Jobs = None,
    verbose: options.Verbose = False,
) -> None:
    """Rebuild a run's environments from its locks, run its cases again, and judge."""
    from matrix import reproduce as command
    from reports.compare import require_threshold

    with _plain_errors():
        where = _where(out, runner, python, gpu, timeout_s=timeout, jobs=jobs, verbose=verbose)
        judging = require_threshold(threshold), form.value
        raise typer.Exit(
            command.reproduce(folder.expanduser(), where, rounds, inputs or [], *judging)
        )


@app.command()
def profile(
    env: Annotated[str, Argument(metavar="ENV")],
    suites: options.Suites = None,
    impls: options.Impls = None,
    shapes: options.Shapes = None,
    settings: options.Settings = None,
    tool: Annotated[Profiler, Option(help="Nsight Compute, or a Chrome trace.")] = Profiler.NCU,
    ncu_options: Annotated[str | None, Option(metavar="TEXT", help="Default: --set full.")] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Default: profile.ncu-rep or profile.json.")
    ] = None,
    runner: options.RunnerChoice = RunnerKind.AUTO,
    python: options.Pythons = None,
    device: options.DeviceChoice = DeviceKind.CUDA,
    gpu: options.Gpu = None,
) -> None:
    """Check one cell, then profile one call of it."""
    from harness.records.results import METHODS
    from matrix import profiling
    from matrix.run import make_order

    with _plain_errors():
        where = _where(out, runner, python, gpu)
        selection = Selection(
            device=device.value,
            suites=suites or [],
            impls=impls or [],
            shapes=shapes or [],
            settings=settings or [],
        )
        order = make_order([env], selection, METHODS[device.value], 1, lift_gates=False)
        raise typer.Exit(profiling.profile(order, where, tool.value, ncu_options))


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
    envs: options.Pins = None,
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
def build(envs: options.Envs = None) -> None:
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
    envs: options.Pins = None,
    runner: options.RunnerChoice = RunnerKind.AUTO,
    python: options.Pythons = None,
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
    runner: options.RunnerChoice = RunnerKind.AUTO,
    python: options.Pythons = None,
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
