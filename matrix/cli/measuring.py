"""The commands that measure, and those that read results."""

import atexit
import gc
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from narrowbench.harness.records.results import METHODS, Cache, Timer
from narrowbench.matrix.base.background_imports import importing
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.cli import options
from narrowbench.matrix.cli.options import MOST_ROUNDS, Profiler, Texts
from narrowbench.matrix.cli.shared import cluster_of, execution_options, plain_errors
from narrowbench.matrix.planning.selection import Selection
from narrowbench.reports.output.formats import ReportFormat

# These take about as long to import as torch does in a worker.
_FOR_THE_REPORT = (
    "narrowbench.matrix.commands.run",
    "narrowbench.reports.plots.drawing",
    "narrowbench.reports.output.page",
)


def run(
    envs: options.Envs = None,
    suites: options.Suites = None,
    quick: Annotated[bool, Option("--quick", help="Only each suite's quick shapes.")] = False,
    slow: options.Slow = False,
    trust: options.Trust = False,
    impls: options.Impls = None,
    shapes: options.Shapes = None,
    shape_files: Annotated[
        list[Path] | None,
        Option("--shapes", metavar="FILE", help="A table or JSON of shapes. Repeatable."),
    ] = None,
    models: options.Models = None,
    tp_sizes: options.TpSizes = None,
    ep_sizes: options.EpSizes = None,
    ms: options.Tokens = None,
    settings: options.Settings = None,
    kernels: options.Kernels = None,
    matrix: options.OwnMatrix = None,
    rounds: Annotated[
        int,
        Option(
            metavar="N", min=1, max=MOST_ROUNDS, help="Fresh processes for each cell, at least."
        ),
    ] = 1,
    max_rounds: options.MaxRounds = None,
    timer: Annotated[Timer | None, Option(help="Default: trace.")] = None,
    cache: Annotated[Cache | None, Option(help="Default: cold, if the timer can.")] = None,
    power: options.PowerChoice = None,
    out: options.Out = None,
    resume: options.Resume = False,
    dry_run: options.DryRun = False,
    runner: options.RunnerChoice = "auto",
    python: options.Pythons = None,
    device: options.DeviceChoice = "cuda",
    gpu: options.Gpu = None,
    timeout: options.Timeout = 900,
    jobs: options.Jobs = None,
    lift_gates: Annotated[
        bool, Option("--lift-gates", help="Try kernels on GPUs that they are not meant for.")
    ] = False,
    seed: options.Seed = None,
    baseline: options.Baselines = None,
    slurm: Annotated[
        bool, Option("--slurm", help="Submit a job array. Each --slurm-* option implies this.")
    ] = False,
    slurm_jobs: Annotated[
        int | None, Option(metavar="N", min=1, max=1000, help="One GPU each. Default: 1.")
    ] = None,
    slurm_partition: options.SlurmName = None,
    slurm_account: options.SlurmName = None,
    slurm_gpu_type: options.SlurmGpuType = None,
    slurm_time: options.SlurmTime = None,
    slurm_option: options.SlurmOptions = None,
    verbose: options.Verbose = False,
) -> None:
    """Check and time the kernels of each environment, then write one report."""
    from narrowbench.matrix.catalog.inputs.shape_files import read_shapes
    from narrowbench.matrix.catalog.inputs.shape_text import parse_shape
    from narrowbench.matrix.execution.execute import execute
    from narrowbench.matrix.execution.store import resumed_folder
    from narrowbench.matrix.planning.methods import choose_method
    from narrowbench.matrix.planning.run_spec import make_run_spec

    with plain_errors():
        execution = execution_options(
            out,
            runner,
            python,
            gpu,
            seed=seed,
            resume=resume,
            timeout_s=timeout,
            jobs=jobs,
            verbose=verbose,
        )
        selection = Selection(
            device=device,
            suites=suites or [],
            impls=impls or [],
            shapes=[
                *map(parse_shape, shapes or []),
                *(s for f in shape_files or [] for s in read_shapes(f.expanduser())),
            ],
            models=models or [],
            tp_sizes=tp_sizes or [],
            ep_sizes=ep_sizes or [],
            ms=ms or [],
            settings=settings or [],
            kernels=kernels or [],
            matrix=matrix,
            quick=quick,
            with_slow=slow,
            trusts_resumed=trust,
        )
        method = choose_method(device, timer, cache, power)
        spec = make_run_spec(
            envs or [],
            selection,
            method,
            rounds,
            lift_gates=lift_gates,
            max_rounds=max_rounds,
            resumed=resumed_folder(execution.out, resume=resume),
            dry_run=dry_run,
        )
        if baseline:
            from narrowbench.reports.analysis.baselines import require_baselines

            require_baselines(baseline, spec.plan)
        cluster = cluster_of(
            slurm,
            jobs=slurm_jobs,
            partition=slurm_partition,
            account=slurm_account,
            gpu_type=slurm_gpu_type,
            time_limit=slurm_time,
            options=slurm_option or None,
        )
        if dry_run:
            from narrowbench.matrix.commands.dry_run import preview

            preview(spec, execution, cluster)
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
        raise typer.Exit(command.conclude(outcome, baseline or []))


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
    out: options.Out = None,
    resume: options.Resume = False,
    runner: options.RunnerChoice = "auto",
    python: options.Pythons = None,
    gpu: options.Gpu = None,
    timeout: options.Timeout = 900,
    jobs: options.Jobs = None,
    verbose: options.Verbose = False,
) -> None:
    """Rebuild a run's environments from its locks, run its cases again, and judge."""
    from narrowbench.matrix.commands import reproduce as command
    from narrowbench.matrix.commands.trust import require_consent
    from narrowbench.reports.compare import require_threshold

    with plain_errors():
        execution = execution_options(
            out, runner, python, gpu, resume=resume, timeout_s=timeout, jobs=jobs, verbose=verbose
        )
        fraction = require_threshold(threshold)
        repeat = command.open_repeat(folder.expanduser(), rounds, inputs or [], max_rounds)
        is_foreign = command.announce(repeat, execution)
        if dry_run:
            return
        if not trust:
            require_consent(repeat.code, is_foreign=is_foreign)
        raise typer.Exit(command.reproduce(repeat, execution, fraction, form))


def profile(
    env: Annotated[str, Argument(metavar="ENV")],
    suites: options.Suites = None,
    impls: options.Impls = None,
    shapes: options.Shapes = None,
    settings: options.Settings = None,
    kernels: options.Kernels = None,
    matrix: options.OwnMatrix = None,
    tool: Annotated[Profiler, Option(help="Nsight Compute, or a Chrome trace.")] = "ncu",
    ncu_options: Annotated[str | None, Option(metavar="TEXT", help="Default: --set full.")] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Default: profile.ncu-rep or profile.json.")
    ] = None,
    runner: options.RunnerChoice = "auto",
    python: options.Pythons = None,
    device: options.DeviceChoice = "cuda",
    gpu: options.OneGpu = None,
) -> None:
    """Check one cell, then profile one call of it."""
    from narrowbench.matrix.catalog.inputs.shape_text import parse_shape
    from narrowbench.matrix.commands import profile as command
    from narrowbench.matrix.planning.run_spec import make_run_spec

    with plain_errors():
        execution = execution_options(out, runner, python, gpu)
        selection = Selection(
            device=device,
            suites=suites or [],
            impls=impls or [],
            shapes=list(map(parse_shape, shapes or [])),
            settings=settings or [],
            kernels=kernels or [],
            matrix=matrix,
        )
        spec = make_run_spec([env], selection, METHODS[device], 1, lift_gates=False)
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
