"""The `narrowbench` command. Each command imports what it needs, so that --help is quick."""

from typing import Annotated

import typer
from typer import Option

from narrowbench import __version__
from narrowbench.matrix.cli import advise, environments, estimate, layers, results, run, tune
from narrowbench.matrix.cli.list_options import ListOptionsCommand
from narrowbench.matrix.cli.pipes import PipeSafeGroup

app = typer.Typer(
    cls=PipeSafeGroup,
    help="Checked, reproducible benchmarks of FP8, NVFP4 and MX GPU kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=ListOptionsCommand)(run.run)
app.command(cls=ListOptionsCommand)(advise.advise)
app.command(cls=ListOptionsCommand)(estimate.estimate)
app.command(cls=ListOptionsCommand)(results.report)
app.command()(results.compare)
app.command()(results.reproduce)
app.command()(run.profile)
app.command(cls=ListOptionsCommand)(tune.tune)
app.command("formats")(run.format_errors)
app.command("list")(environments.list_matrix)
app.command()(environments.outdated)
app.command(cls=ListOptionsCommand)(layers.layers)
app.command()(environments.doctor)
app.command()(environments.lock)
app.command()(environments.build)
app.command()(environments.export)
app.command("import")(environments.import_environments)
app.command()(environments.contract)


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


def main(arguments: list[str]) -> int:
    """Run a command in this process, and give its exit status."""
    try:
        app(arguments, prog_name="narrowbench")
    except SystemExit as ending:
        return int(ending.code or 0)
    return 0
