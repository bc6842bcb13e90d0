"""Write the config of one GPU's share of a model, so that a server can start on it alone."""

import copy
import json
import math
from dataclasses import replace
from typing import Any

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.catalog.models.config import (
    Config,
    Fields,
    decoder_config,
    nested_configs,
    spellings,
)
from narrowbench.matrix.catalog.models.layers import Checkpoint, Layer
from narrowbench.matrix.catalog.models.quantisation import SIDE_FILES
from narrowbench.matrix.catalog.models.whole_model import USUAL_VOCABULARY

_CONFIG = "config.json"
_VOCABULARY_UNIT = 64
_DIVIDED_BY_TP = (
    *("num_attention_heads", "num_key_value_heads", "intermediate_size"),
    *("dense_intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"),
    *("linear_num_key_heads", "linear_num_value_heads"),
)


def share_of(checkpoint: Checkpoint, tp_size: int = 1, stages: int = 1) -> Checkpoint:
    """Cut a checkpoint down to one GPU's share, in the first stage of a pipeline.

    The result is read again, and must have just the layers of the real share.
    """
    share, config = checkpoint.on_one_gpu(tp_size), copy.deepcopy(checkpoint.config)
    chain, blocks = nested_configs(config, checkpoint.place), math.ceil(share.blocks / stages)
    _cut(decoder_config(chain, checkpoint.place), chain[-1], share.blocks, blocks, tp_size)
    cut = replace(checkpoint, config=config)
    try:
        found = cut.on_one_gpu()
        if found.blocks == blocks and _kinds(found.layers) == _kinds(share.layers):
            return cut
    except UsageError:  # Its architecture has no field for what was cut.
        pass
    raise UsageError(f"no config of {checkpoint.name} has just the layers of one GPU's share")


def files_of(checkpoint: Checkpoint) -> dict[str, str]:
    """Give the texts that an engine loads a checkpoint from, with nothing private and no code."""
    config = _public(checkpoint.config)
    stated = config.get("quantization_config")
    # A built-in FP8 config has only what we read.
    if isinstance(stated, dict) and stated.get("quant_method") == "fp8":
        stated.setdefault("activation_scheme", "dynamic")
    files = {_CONFIG: config, **_public(checkpoint.side_files)}
    return {name: json.dumps(fields) for name, fields in files.items()}


def checkpoint_of(name: str, files: dict[str, str]) -> Checkpoint:
    """Read such texts again. They may come from anyone's results."""
    try:
        side_files = {file: json.loads(files[file]) for file in SIDE_FILES if file in files}
        return Checkpoint(name, name, json.loads(files.get(_CONFIG, "")), side_files)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the stored config of {name} is not JSON: {error}") from error


def _kinds(layers: list[Layer]) -> set[Layer]:
    return {replace(layer, count=1) for layer in layers}


def _cut(decoder: Config, fields: Fields, every: int, blocks: int, tp_size: int) -> None:
    """Cut the decoder's fields, in place, to this many blocks and to one GPU's share."""
    sizes = {"num_hidden_layers": blocks} if blocks < every else {}
    if tp_size > 1:
        if not decoder.count("kv_lora_rank"):  # Or fewer heads would be taken for wider ones.
            usual = decoder.size("hidden_size") // decoder.size("num_attention_heads")
            sizes["head_dim"] = decoder.size("head_dim", usual)
        for key in _DIVIDED_BY_TP:
            if isinstance(size := decoder.get(key), int) and size > 0:
                sizes[key] = max(1, size // tp_size)
        sizes.setdefault("num_key_value_heads", sizes["num_attention_heads"])
        units = decoder.size("vocab_size", USUAL_VOCABULARY) / tp_size / _VOCABULARY_UNIT
        sizes["vocab_size"] = math.ceil(units) * _VOCABULARY_UNIT
    for key, value in fields.items():
        if isinstance(value, list) and len(value) == every:
            fields[key] = value[:blocks]
    for key, size in sizes.items():
        fields.update(
            dict.fromkeys([name for name in spellings(key) if name in fields] or [key], size)
        )


def _public(value: Any) -> Any:
    """Copy a config without its paths, and without the names of the model's own code."""
    if isinstance(value, dict):
        kept = (key for key in value if key != "auto_map" and not key.endswith("name_or_path"))
        return {key: _public(value[key]) for key in kept}
    if isinstance(value, list):
        return list(map(_public, value))
    return scrub(value) if isinstance(value, str) and "/" in value else value
