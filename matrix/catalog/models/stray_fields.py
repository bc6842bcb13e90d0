"""Refuse a field that may size a weight, but that its architecture is not known to have."""

import re

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models.architectures import Architecture
from narrowbench.matrix.catalog.models.blocks import block, count_blocks
from narrowbench.matrix.catalog.models.config import Config
from narrowbench.matrix.catalog.models.parts import Part, Split

# A number under such a name sizes some weight.
SIZING = re.compile(r"(^|_)(experts?|rank|intermediate|ffn|heads?)(_|$)")
# Latent attention has these, but other fields size its weights.
_REDUNDANT = re.compile(r"num_key_value_heads|head_dim|qk_\w+|index_\w+")


def require_no_stray(
    config: Config, architecture: Architecture, split: Split, parts: list[list[Part]]
) -> None:
    """Check the fields behind these parts. One that transformers ignores must not matter."""
    stray = [key for key in config.given if key not in architecture.fields]
    for key in (key for key in stray if key not in config.asked):
        value = config.given[key]
        if (
            type(value) is int
            and value > 1
            and SIZING.search(key)
            and not _REDUNDANT.fullmatch(key)
        ):
            raise config.guess(f"nothing says what {key[:60]} sizes in {architecture.model_type}")
    read = [key for key in stray if key in config.asked]
    if read and _parts(config.without(read), split) != parts:
        key = next((x for x in read if _parts(config.without([x]), split) != parts), read[0])
        raise config.guess(
            f"its {key} would change a layer, but {architecture.model_type} has no such field"
        )


def _parts(config: Config, split: Split) -> list[list[Part]] | None:
    try:
        return [list(block(config, index, split)) for index in range(count_blocks(config))]
    except UsageError:
        return None
