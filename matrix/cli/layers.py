"""`narrowbench layers`."""

from typing import Annotated, Literal

from typer import Argument, Option

from narrowbench.matrix.cli import options
from narrowbench.matrix.cli.errors import plain_errors

Model = Annotated[
    str, Argument(metavar="MODEL", help="A built-in or Hugging Face name, a config or a folder.")
]


def layers(
    model: Model,
    tp_sizes: options.TpSizes = None,
    ep_sizes: options.EpSizes = None,
    form: Annotated[Literal["text", "json"], Option("--format", help="What to write.")] = "text",
    with_attention: Annotated[
        bool, Option("--with-attention", help="In JSON, list the attention layers too.")
    ] = False,
) -> None:
    """Show the layers that one GPU runs of a model, and the format of each."""
    from narrowbench.matrix.commands.layers import show_layers

    with plain_errors():
        show_layers(model, tp_sizes or [], ep_sizes or [], form, with_attention=with_attention)
