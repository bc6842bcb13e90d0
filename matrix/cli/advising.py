"""`narrowbench advise`."""

from typing import Annotated

import typer
from typer import Argument, Option

from narrowbench.harness.records.cells import Device
from narrowbench.harness.records.results import Cache
from narrowbench.matrix.cli import options
from narrowbench.matrix.cli.models import Model
from narrowbench.matrix.cli.options import MOST_ROUNDS, Texts
from narrowbench.matrix.cli.shared import cluster_of, execution_options, plain_errors
from narrowbench.matrix.planning.selection import Selection


def advise(
    model: Model,
    envs: Annotated[Texts, Argument(metavar="[ENV]...", help="Default: vllm and sglang.")] = None,
    tp_sizes: options.TpSizes = None,
    ep_sizes: options.EpSizes = None,
    ms: options.Mix = None,
    quick: Annotated[bool, Option("--quick", help="Without --m, only 1 and 4096 tokens.")] = False,
    slow: options.Slow = False,
    trust: options.Trust = False,
    verify: Annotated[
        bool, Option("--verify", help="Confirm it in the real engine, on dummy weights.")
    ] = False,
    impls: options.Impls = None,
    settings: Annotated[
        Texts, Option("--set", metavar="routing=VALUE", help="uniform, skewed or a file.")
    ] = None,
    matrix: options.OwnMatrix = None,
    rounds: Annotated[
        int, Option(metavar="N", min=2, max=MOST_ROUNDS, help="For a backend that may win.")
    ] = 3,
    max_rounds: Annotated[
        int | None,
        Option(metavar="N", min=2, max=MOST_ROUNDS, help="For close rivals. Default: three more."),
    ] = None,
    cache: Annotated[Cache | None, Option(help="Default: cold.")] = None,
    power: options.PowerChoice = None,
    out: options.Out = None,
    resume: options.Resume = False,
    dry_run: options.DryRun = False,
    runner: options.RunnerChoice = "auto",
    python: options.Pythons = None,
    device: Annotated[Device, Option(help="The engines' kernels need cuda.")] = "cuda",
    gpu: options.OneGpu = None,
    timeout: options.Timeout = 900,
    jobs: options.Jobs = None,
    seed: options.Seed = None,
    slurm: Annotated[
        bool, Option("--slurm", help="Submit one job. Each --slurm-* option implies this.")
    ] = False,
    slurm_partition: options.SlurmName = None,
    slurm_account: options.SlurmName = None,
    slurm_gpu_type: options.SlurmGpuType = None,
    slurm_time: options.SlurmTime = None,
    slurm_option: options.SlurmOptions = None,
    verbose: options.Verbose = False,
) -> None:
    """Measure a model's layers under each backend, and print the flags to serve it with."""
    from narrowbench.matrix.catalog.models.lookup import find_one
    from narrowbench.matrix.commands import advise as command
    from narrowbench.matrix.execution.execute import execute
    from narrowbench.matrix.execution.store import resumed_folder
    from narrowbench.matrix.planning.advice import Effort, plan_advice
    from narrowbench.matrix.planning.methods import choose_method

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
            impls=impls or [],
            models=[model],
            tp_sizes=tp_sizes or [],
            ep_sizes=ep_sizes or [],
            ms=ms or [],
            settings=settings or [],
            matrix=matrix,
            quick=quick,
            trusts_resumed=trust,
        )
        spec = plan_advice(
            envs or [],
            selection,
            choose_method(device, None, cache, power),
            Effort(rounds=rounds, max_rounds=max_rounds, with_slow=slow),
            resumed_folder(execution.out, resume=resume),
            dry_run=dry_run,
        )
        cluster = cluster_of(
            slurm,
            partition=slurm_partition,
            account=slurm_account,
            gpu_type=slurm_gpu_type,
            time_limit=slurm_time,
            options=slurm_option or None,
        )
        found, is_on_cluster = find_one(model), cluster is not None
        command.forewarn(model, found, spec, execution)
        cut = command.model_to_verify(found, spec, is_on_cluster=is_on_cluster) if verify else None
        if dry_run:
            from narrowbench.matrix.commands.dry_run import preview

            preview(spec, execution, cluster)
            command.preview_verifying(cut)
            return
        if cluster:
            from narrowbench.matrix.execution.slurm import execute_on_cluster

            outcome = execute_on_cluster(spec, execution, cluster)
        else:
            outcome = execute(spec, execution)
        raise typer.Exit(command.conclude(spec, execution, outcome, found, cut))
