"""`narrowbench advise`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.harness.records.results import Cache
from narrowbench.matrix.cli import options
from narrowbench.matrix.cli.layers import Model
from narrowbench.matrix.cli.option_groups import (
    execution_options,
    group,
    selection_options,
    slurm_options,
    traffic_options,
    with_groups,
)
from narrowbench.matrix.cli.options import MOST_ROUNDS, Texts
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.planning.selection import Selection


@with_groups
def advise(
    model: Model,
    envs: Annotated[Texts, Argument(metavar="[ENV]...", help="Default: vllm and sglang.")] = None,
    selection: Selection = group(
        selection_options,
        ("suites", "shapes", "shape_files", "models", "kernels"),
        tp_sizes=options.OneTpSize,
        ep_sizes=options.OneEpSize,
        ms=options.Mix,
        quick=Annotated[bool, Option("--quick", help="Without --m, only 1 and 4096 tokens.")],
        settings=Annotated[
            Texts, Option("--set", metavar="routing=VALUE", help="uniform, skewed or a file.")
        ],
        device=options.EngineDevice,
    ),
    traffic: Traffic = group(traffic_options),
    verify: Annotated[
        bool, Option("--verify", help="Measure the advised servers again, for an interval.")
    ] = False,
    tiles: Annotated[
        Path | None, Option(metavar="DIR", help="Try the tiles that tune wrote there on a server.")
    ] = None,
    layers_only: Annotated[
        bool, Option("--layers-only", help="Start no server. The advice is then an estimate.")
    ] = False,
    rounds: Annotated[
        int,
        Option(
            metavar="N", min=2, max=MOST_ROUNDS, help="For a backend that may win, and --verify."
        ),
    ] = 3,
    max_rounds: Annotated[
        int | None,
        Option(metavar="N", min=2, max=MOST_ROUNDS, help="For close rivals. Default: three more."),
    ] = None,
    cache: Annotated[Cache | None, Option(help="The state of L2. Default: cold.")] = None,
    power: options.PowerChoice = None,
    dry_run: options.DryRun = False,
    execution: ExecutionOptions = group(execution_options, gpu=options.OneGpu),
    cluster: Any = group(slurm_options, ("slurm_jobs",)),
) -> None:
    """Find the flags that make a real server fastest, for a model and its traffic."""
    from narrowbench.matrix.catalog.models.lookup import find_one
    from narrowbench.matrix.commands.advise import command
    from narrowbench.matrix.execution.execute import execute
    from narrowbench.matrix.execution.store import resumed_folder
    from narrowbench.matrix.planning.advice import Effort, plan_advice
    from narrowbench.matrix.planning.timing_methods import choose_method

    effort = Effort(
        rounds=rounds,
        max_rounds=max_rounds,
        with_slow=selection.with_slow,
        traffic=traffic,
        with_servers=not layers_only,
        verifies=verify,
        tiles=tiles,
    )
    spec = plan_advice(
        envs or [],
        replace(selection, models=[model]),
        choose_method(selection.device, None, cache, power),
        effort,
        resumed_folder(execution.out, resume=execution.resume),
        dry_run=dry_run,
    )
    found = find_one(model)
    command.forewarn(model, found, spec, execution, is_dry=dry_run)
    if dry_run:
        from narrowbench.matrix.commands.dry_run import preview

        if preview(spec, execution, cluster):
            command.preview(spec)
        return
    if cluster:
        from narrowbench.matrix.execution.slurm import execute_on_cluster

        outcome = execute_on_cluster(spec, execution, cluster)
    else:
        with command.pointing_to_estimate(model):
            outcome = execute(spec, execution)
    raise typer.Exit(command.conclude(spec, outcome, found, tiles))
