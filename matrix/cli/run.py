"""The commands that measure kernels: `run`, `profile` and `formats`."""

import atexit
import gc
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from narrowbench.harness.records.results import METHODS, Cache, Timer
from narrowbench.matrix.base.background_imports import importing
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.gpus import find_gpu_model
from narrowbench.matrix.cli import options
from narrowbench.matrix.cli.errors import plain_errors
from narrowbench.matrix.cli.option_groups import (
    execution_options,
    group,
    selection_options,
    slurm_options,
    with_groups,
)
from narrowbench.matrix.cli.options import MOST_ROUNDS, Profiler, Texts
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.planning.selection import Selection

# These take about as long to import as torch does in a worker.
_FOR_THE_REPORT = (
    "narrowbench.matrix.commands.run",
    "narrowbench.reports.plots.drawing",
    "narrowbench.reports.output.page",
)


@with_groups
def run(
    envs: options.Envs = None,
    selection: Selection = group(selection_options),
    rounds: Annotated[
        int,
        Option(
            metavar="N", min=1, max=MOST_ROUNDS, help="Fresh processes for each cell, at least."
        ),
    ] = 1,
    max_rounds: options.MaxRounds = None,
    timer: Annotated[Timer | None, Option(help="How a call is timed. Default: trace.")] = None,
    cache: Annotated[
        Cache | None, Option(help="The state of L2. Default: cold, if the timer can.")
    ] = None,
    power: options.PowerChoice = None,
    dry_run: options.DryRun = False,
    on: Annotated[
        str | None,
        Option(metavar="GPU", help="With --dry-run: the kernels that, say, an a100 would run."),
    ] = None,
    execution: ExecutionOptions = group(execution_options),
    lift_gates: Annotated[
        bool, Option("--lift-gates", help="Try kernels on GPUs that they are not meant for.")
    ] = False,
    baseline: options.Baselines = None,
    cluster: Any = group(slurm_options),
) -> None:
    """Check and time the kernels of each environment, then write one report."""
    from narrowbench.matrix.execution.execute import execute
    from narrowbench.matrix.execution.store import resumed_folder
    from narrowbench.matrix.planning.run_spec import make_run_spec
    from narrowbench.matrix.planning.timing_methods import choose_method

    if on is not None and (not dry_run or selection.device == "cpu"):
        raise UsageError("--on needs --dry-run, and contradicts --device cpu")
    gpu = None if on is None else find_gpu_model(on)
    spec = make_run_spec(
        envs or [],
        selection,
        choose_method(selection.device, timer, cache, power),
        rounds,
        lift_gates=lift_gates,
        max_rounds=max_rounds,
        resumed=resumed_folder(execution.out, resume=execution.resume),
        dry_run=dry_run,
    )
    if baseline:
        from narrowbench.reports.analysis.baselines import require_baselines

        require_baselines(baseline, spec.plan)
    if dry_run:
        from narrowbench.matrix.commands.dry_run import preview

        preview(spec, execution, cluster, gpu)
        return
    if cluster:
        from narrowbench.matrix.execution.slurm import execute_on_cluster

        outcome = execute_on_cluster(spec, execution, cluster)
    else:
        with importing(*_FOR_THE_REPORT):
            outcome = execute(spec, execution)
    from narrowbench.matrix.commands import run as command

    # Python's last collection would walk all of pandas and matplotlib.
    atexit.register(gc.freeze)
    users_impl = next((cell.impl for cell in spec.plan if spec.matrix.is_users(cell)), None)
    raise typer.Exit(command.conclude(outcome, baseline or [], users_impl))


@with_groups
def profile(
    env: Annotated[str, Argument(metavar="ENV", help="The environment that has the kernel.")],
    selection: Selection = group(
        selection_options,
        ("quick", "slow", "trust", "shape_files", "models", "tp_sizes", "ep_sizes", "ms"),
    ),
    tool: Annotated[Profiler, Option(help="Nsight Compute, or a Chrome trace.")] = "ncu",
    ncu_options: Annotated[
        str | None, Option(metavar="TEXT", help="For Nsight Compute. Default: --set full.")
    ] = None,
    execution: ExecutionOptions = group(
        execution_options,
        ("resume", "timeout", "jobs", "seed", "verbose"),
        out=Annotated[
            Path | None, Option(metavar="FILE", help="Default: profile.ncu-rep or profile.json.")
        ],
        gpu=options.OneGpu,
    ),
) -> None:
    """Check one cell, then profile one call of it."""
    from narrowbench.matrix.commands import profile as command
    from narrowbench.matrix.planning.run_spec import make_run_spec

    spec = make_run_spec([env], selection, METHODS[selection.device], 1, lift_gates=False)
    raise typer.Exit(command.profile(spec, execution, tool, ncu_options))


def format_errors(
    inputs: Annotated[
        Texts,
        Argument(
            metavar="[INPUTS]...",
            help="gaussian, outliers or FILE.safetensors[:GLOB]. Default: the first two.",
        ),
    ] = None,
    runner: options.RunnerChoice = "auto",
    python: options.Pythons = None,
) -> None:
    """Show each format's error, with and without the Hadamard transform. This needs no GPU."""
    from narrowbench.matrix.base import terminal
    from narrowbench.matrix.commands.formats import error_table

    with plain_errors():
        terminal.show_tables([error_table(inputs or [], runner, python or [])])
