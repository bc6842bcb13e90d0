"""The `narrowbench` command. Each command imports what it needs, so that --help is quick."""

from typing import Annotated

import typer
from typer import Option

from narrowbench import __version__
from narrowbench.matrix.cli import advising, measuring, models, setting_up, tuning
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
app.command(cls=ListOptionsCommand)(measuring.run)
app.command(cls=ListOptionsCommand)(advising.advise)
app.command(cls=ListOptionsCommand)(measuring.report)
app.command()(measuring.compare)
app.command()(measuring.reproduce)
app.command()(measuring.profile)
app.command(cls=ListOptionsCommand)(tuning.tune)
app.command("formats")(measuring.format_errors)
app.command("list")(setting_up.list_matrix)
app.command()(setting_up.outdated)
app.command(cls=ListOptionsCommand)(models.layers)
app.command()(setting_up.doctor)
app.command()(setting_up.lock)
app.command()(setting_up.build)
app.command()(setting_up.export)
app.command("import")(setting_up.import_environments)
app.command()(setting_up.contract)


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
