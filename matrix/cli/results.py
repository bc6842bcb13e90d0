"""The commands that start from stored results: `report`, `compare` and `reproduce`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.cli import options
from narrowbench.matrix.cli.errors import plain_errors
from narrowbench.matrix.cli.option_groups import execution_options, group, with_groups
from narrowbench.matrix.cli.options import MOST_ROUNDS, Texts
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.reports.output.formats import ReportFormat


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Results folders.")],
    formats: Annotated[
        list[ReportFormat] | None, Option("--format", help="Default: md. Repeatable with --out.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write report.<format> here, not to stdout.")
    ] = None,
    impls: Annotated[
        Texts,
        Option(
            "--impl",
            metavar="GLOB[@ENV]",
            help="Only these. As Markdown, a short table against the best rival. Repeatable.",
        ),
    ] = None,
    suites: options.Suites = None,
    baseline: options.Baselines = None,
    models: options.Models = None,
    tp_sizes: options.TpSizes = None,
    ep_sizes: options.EpSizes = None,
) -> None:
    """Collate stored results. This needs no GPU and no vendor library."""
    from narrowbench.matrix.commands import report as command

    with plain_errors():
        names = [str(kind) for kind in formats or [ReportFormat.MARKDOWN]]
        if out is None and len(names) > 1:
            raise UsageError("several formats need --out")
        if impls and ReportFormat.MARKDOWN in names:
            from narrowbench.matrix.commands.pull_request import write_table

            if models or tp_sizes or ep_sizes:
                raise UsageError("--impl's table sums no model; leave out --models and its sizes")
            write_table(folders, out, impls, suites or [], baseline or [])
            names, baseline = [name for name in names if name != ReportFormat.MARKDOWN], []
        if names:
            sums = models or [], tp_sizes or [], ep_sizes or []
            command.report(folders, names, out, baseline or [], *sums, suites or [], impls or [])


def compare(
    old: Annotated[str, Argument(metavar="OLD", help="DIR, or DIR@ENV for one environment.")],
    new: Annotated[str, Argument(metavar="NEW", help="The same.")],
    threshold: options.Threshold = 3,
    strict: Annotated[
        bool, Option("--strict", help="Exit with 3 unless NEW has every cell of OLD.")
    ] = False,
    form: options.FormChoice = "text",
) -> None:
    """Judge each cell as faster, slower or the same, and fail on a regression."""
    from narrowbench.matrix.catalog.environments.vendors import load_matrix
    from narrowbench.matrix.commands.compare import show_comparison
    from narrowbench.reports import compare as gate
    from narrowbench.reports.compare.sides import open_side

    with plain_errors():
        fraction = gate.require_threshold(threshold)
        defaults = [env.name for env in load_matrix().select([])]
        sides = open_side(old, defaults), open_side(new, defaults)
        comparison = gate.compare(*sides, fraction, strict=strict)
        raise typer.Exit(show_comparison(comparison, gate.as_gate(comparison), form))


@with_groups
def reproduce(
    folder: Annotated[Path, Argument(metavar="DIR", help="The results to repeat.")],
    rounds: Annotated[
        int | None,
        Option(metavar="N", min=1, max=MOST_ROUNDS, help="Default: as stored, or 3 if that is 1."),
    ] = None,
    max_rounds: options.MaxRounds = None,
    threshold: options.Threshold = 5,
    inputs: Annotated[
        Texts, Option(metavar="FILE", help="A safetensors file that the run used. Repeatable.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Say what it would install and run, and stop.")
    ] = False,
    trust: Annotated[
        bool, Option("--trust", help="Install the folder's packages, and run its code.")
    ] = False,
    form: options.FormChoice = "text",
    execution: ExecutionOptions = group(execution_options, ("seed",)),
) -> None:
    """Rebuild a run's environments from its locks, run its cases again, and judge."""
    from narrowbench.matrix.base import terminal
    from narrowbench.matrix.commands import reproduce as command
    from narrowbench.matrix.commands.trust import require_consent
    from narrowbench.reports.compare import require_threshold

    fraction = require_threshold(threshold)
    repeat = command.open_repeat(folder.expanduser(), rounds, inputs or [], max_rounds)
    is_foreign = command.announce(repeat, execution)
    if dry_run:
        if is_foreign or repeat.code:
            terminal.say("A real run asks first, and with no terminal it needs --trust.")
        return
    if not trust:
        require_consent(repeat.code, is_foreign=is_foreign)
    raise typer.Exit(command.reproduce(repeat, execution, fraction, form))
