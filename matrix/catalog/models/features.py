"""Name the features of a checkpoint's quantisation for which an engine may refuse to load it."""

from collections.abc import Iterator

from narrowbench.matrix.catalog.models.config import Config
from narrowbench.matrix.catalog.models.layers import Checkpoint
from narrowbench.matrix.catalog.models.quantisation import method_of
from narrowbench.matrix.catalog.models.schemes import WHOLE_ROW


def features_of(checkpoint: Checkpoint) -> Iterator[str]:
    """Name the checkpoint's features, as keys of `features` in checkpoint_formats.toml."""
    fields = checkpoint.quantization_config
    method = method_of(fields)
    if method == "gptq":
        dynamic = fields.table("dynamic")
        own = (dynamic.table(key).given for key in dynamic.given if not key.startswith("-:"))
        for overrides in ({}, *own):
            yield from _of_gptq(fields.overridden(overrides))
    elif method == "awq":
        if (fields.count("w_bit") or fields.size("bits", 4)) != 4:
            yield "awq-bits"
        if "quant_config.json" in checkpoint.side_files:
            yield "awq-side-file"
    elif method == "compressed-tensors":
        if fields.table("sparsity_config").get("targets"):
            yield "sparse"
        groups = fields.table("config_groups")
        orders = (groups.table(key).table("weights").get("actorder") for key in groups.given)
        if any(order in (True, "group", "dynamic") for order in orders):
            yield "grouped-act-order"


def _of_gptq(fields: Config) -> Iterator[str]:
    if fields.get("desc_act") and fields.get("group_size") != WHOLE_ROW:
        yield "gptq-act-order"
    if fields.get("sym") is False:
        yield "gptq-asymmetric"
    if fields.size("bits", 4) not in (4, 8):
        yield "gptq-bits"
