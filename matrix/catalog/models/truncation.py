"""Cut a model down to a few blocks and to one GPU's share, so that an engine can start on it."""

import copy
import operator
from dataclasses import dataclass, replace
from typing import Any

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models.config import (
    Config,
    Fields,
    decoder_config,
    nested_configs,
    spellings,
)
from narrowbench.matrix.catalog.models.layers import Checkpoint, Layer

# A hybrid model needs more than the first to have a block of each kind.
_BLOCKS = (4, 8, 12)
_USUAL_VOCABULARY = 150_000
_DIVIDED_BY_TP = (
    *("num_attention_heads", "num_key_value_heads", "intermediate_size"),
    *("dense_intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"),
    *("linear_num_key_heads", "linear_num_value_heads"),
)


@dataclass(frozen=True)
class CutModel:
    config: dict[str, Any]
    side_files: dict[str, Any]
    blocks: int
    counts: list[int]  # Of each layer of the whole model's share, in its order.
    weight_bytes: int  # Roughly.


def cut_down(checkpoint: Checkpoint, tp_size: int) -> CutModel:
    """Cut a checkpoint down to a few blocks of one GPU's share.

    The result is read again, and must have just the layers of the real share.
    """
    share = checkpoint.on_one_gpu(tp_size)
    wanted = list(map(_uncounted, share.layers))
    for blocks in dict.fromkeys(min(blocks, share.blocks) for blocks in _BLOCKS):
        config = copy.deepcopy(checkpoint.config)
        chain = nested_configs(config, checkpoint.place)
        decoder = decoder_config(chain, checkpoint.place)
        _cut(decoder, chain[-1], share.blocks, blocks, tp_size)
        try:
            found = replace(checkpoint, config=config).on_one_gpu()
        except UsageError:  # Its architecture has no field for what was cut.
            continue
        counts = {_uncounted(layer): layer.count for layer in found.layers}
        if counts.keys() == set(wanted) and found.blocks == blocks:
            size = _weight_bytes(found.layers, decoder)
            return CutModel(
                _loadable(config), checkpoint.side_files, blocks, [counts[x] for x in wanted], size
            )
    raise UsageError(
        f"--verify cannot cut {checkpoint.name} down to a few blocks that have the same layers"
    )


def _uncounted(layer: Layer) -> Layer:
    return replace(layer, count=1)


def _weight_bytes(layers: list[Layer], decoder: Config) -> int:
    """Estimate the bytes of the weights, with the embedding and the output head.

    Four-bit weights may be padded or repacked.
    """
    matrices = (x.count * x.n * x.k * (3 * x.experts if x.experts else 1) for x in layers)
    widths = (2 if x.format in ("bf16", "fp16") else 1 for x in layers)
    ends = 2 * 2 * decoder.size("vocab_size", _USUAL_VOCABULARY) * decoder.size("hidden_size")
    return ends + sum(map(operator.mul, matrices, widths))


def _cut(decoder: Config, fields: Fields, every: int, blocks: int, tp_size: int) -> None:
    """Cut the decoder's fields, in place, to this many blocks and to one GPU's share."""
    sizes = {"num_hidden_layers": blocks}
    if decoder.count("first_k_dense_replace"):
        sizes["first_k_dense_replace"] = 1
    if decoder.count("num_nextn_predict_layers"):
        sizes["num_nextn_predict_layers"] = 0
    if tp_size > 1:
        if not decoder.count("kv_lora_rank"):  # Or fewer heads would be taken for wider ones.
            usual = decoder.size("hidden_size") // decoder.size("num_attention_heads")
            sizes["head_dim"] = decoder.size("head_dim", usual)
        for key in _DIVIDED_BY_TP:
            if isinstance(size := decoder.get(key), int) and size > 0:
                sizes[key] = max(1, size // tp_size)
        sizes.setdefault("num_key_value_heads", sizes["num_attention_heads"])
    for key, value in fields.items():
        if isinstance(value, list) and len(value) == every:
            fields[key] = value[:blocks]
    for key, size in sizes.items():
        fields.update(
            dict.fromkeys([name for name in spellings(key) if name in fields] or [key], size)
        )


def _loadable(config: dict[str, Any]) -> dict[str, Any]:
    """Mend a config, in place, so that an engine can load it.

    A model's own code is not there to run, and a built-in FP8 config has only what we read.
    """
    config.pop("auto_map", None)
    stated = config.get("quantization_config")
    if isinstance(stated, dict) and stated.get("quant_method") == "fp8":
        stated.setdefault("activation_scheme", "dynamic")
    return config
