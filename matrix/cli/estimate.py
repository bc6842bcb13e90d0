"""`narrowbench estimate`."""

from typing import Annotated, Literal

from typer import Argument, Option

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.matrix.base.size_limits import MAX_DIMENSION
from narrowbench.matrix.cli.layers import Model
from narrowbench.matrix.cli.option_groups import group, traffic_options, with_groups
from narrowbench.matrix.cli.options import Sizes, Texts


@with_groups
def estimate(
    model: Model,
    on: Annotated[
        list[str],
        Option(
            metavar="GPU|DIR", help="h100, h200, or a folder of results from any GPU. Repeatable."
        ),
    ],
    envs: Annotated[Texts, Argument(metavar="[ENV]...", help="Default: vllm and sglang.")] = None,
    traffic: Traffic = group(traffic_options),
    tp_sizes: Annotated[
        Sizes,
        Option(metavar="N...", min=1, max=MAX_DIMENSION, help="Default: the smallest that fits."),
    ] = None,
    form: Annotated[Literal["text", "json"], Option("--format", help="What to write.")] = "text",
) -> None:
    """Estimate a model's memory and speed on a GPU that you do not have."""
    from narrowbench.matrix.catalog.models.lookup import find_one
    from narrowbench.matrix.commands.estimate import command
    from narrowbench.matrix.commands.layers import say_which_model

    found = find_one(model)
    say_which_model(model, found)
    gpus = [command.gpu_for(text, found.checkpoint, traffic) for text in command.named_gpus(on)]
    asked = envs or [], traffic, tp_sizes or []
    command.show([command.estimate(found.checkpoint, gpu, *asked) for gpu in gpus], form)
