"""`narrowbench tune`."""

from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from narrowbench.matrix.cli import options
from narrowbench.matrix.cli.layers import Model
from narrowbench.matrix.cli.option_groups import (
    execution_options,
    group,
    selection_options,
    with_groups,
)
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.planning.selection import Selection


@with_groups
def tune(
    model: Model,
    env: Annotated[str, Argument(metavar="[ENV]", help="A release of vLLM or SGLang.")] = "vllm",
    selection: Selection = group(
        selection_options,
        ("suites", "quick", "slow", "trust", "impls", "shapes", "shape_files", "models", "kernels"),
        tp_sizes=options.OneTpSize,
        ep_sizes=options.OneEpSize,
        device=options.EngineDevice,
        settings=Annotated[
            options.Texts,
            Option("--set", metavar="FIELD=VALUE", help="Of the suite moe, such as format=bf16."),
        ],
    ),
    rounds: Annotated[
        int,
        Option(
            metavar="N", min=2, max=options.MOST_ROUNDS, help="Fresh processes that time a winner."
        ),
    ] = 3,
    execution: ExecutionOptions = group(
        execution_options, ("resume", "timeout", "verbose"), gpu=options.OneGpu
    ),
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="The limit for one tile to compile, or to run.")
    ] = 120,
    dry_run: options.DryRun = False,
) -> None:
    """Find checked tiles for a model's experts, and write the files that the engine loads."""
    from narrowbench.matrix.commands import tune as command
    from narrowbench.matrix.commands.tune.dry_run import preview
    from narrowbench.matrix.commands.tune.layers import plan_tuning

    plan = plan_tuning(model, env, selection)
    if dry_run:
        preview(plan, execution)
    else:
        command.tune(plan, replace(execution, timeout_s=timeout), rounds)
