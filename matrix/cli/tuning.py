"""The command that tunes an engine's kernel."""

from typing import Annotated

from typer import Argument, Option

from narrowbench.matrix.cli import options
from narrowbench.matrix.cli.models import Model
from narrowbench.matrix.cli.shared import execution_options, plain_errors
from narrowbench.matrix.planning.selection import Selection


def tune(
    model: Model,
    env: Annotated[str, Argument(metavar="[ENV]", help="A release of vLLM or SGLang.")] = "vllm",
    tp_sizes: options.TpSizes = None,
    ep_sizes: options.EpSizes = None,
    ms: options.Tokens = None,
    settings: options.Settings = None,
    matrix: options.OwnMatrix = None,
    rounds: Annotated[
        int,
        Option(
            metavar="N", min=2, max=options.MOST_ROUNDS, help="Fresh processes that time a winner."
        ),
    ] = 3,
    out: options.Out = None,
    runner: options.RunnerChoice = "auto",
    python: options.Pythons = None,
    device: options.DeviceChoice = "cuda",
    gpu: options.OneGpu = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="The limit for one tile to compile, or to run.")
    ] = 120,
    jobs: options.Jobs = None,
    seed: options.Seed = None,
) -> None:
    """Find checked tiles for a model's experts, and write the files that the engine loads."""
    from narrowbench.matrix.commands import tune as command
    from narrowbench.matrix.commands.tune.layers import plan_tuning

    with plain_errors():
        execution = execution_options(
            out, runner, python, gpu, seed=seed, timeout_s=timeout, jobs=jobs
        )
        selection = Selection(
            device=device,
            tp_sizes=tp_sizes or [],
            ep_sizes=ep_sizes or [],
            ms=ms or [],
            settings=settings or [],
            matrix=matrix,
        )
        command.tune(plan_tuning(model, env, selection), execution, rounds)
