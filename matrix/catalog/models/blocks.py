"""What each block of a decoder holds."""

import math
from collections.abc import Iterator

from narrowbench.matrix.catalog.models.attention import attention
from narrowbench.matrix.catalog.models.config import Config, Fields
from narrowbench.matrix.catalog.models.feed_forward import experts, mlp
from narrowbench.matrix.catalog.models.parts import Part, Split
from narrowbench.matrix.catalog.models.recurrent import recurrent

_MOST_BLOCKS = 1000
_FULL, _SLIDING, _RECURRENT = "full_attention", "sliding_attention", "linear_attention"
_LETTERS = {"M": _RECURRENT, "*": _FULL, "-": "mlp", "E": "moe"}
_MAY_BE_LISTS = (
    "intermediate_size",
    "moe_intermediate_size",
    "num_experts_per_tok",
    "n_shared_experts",
)
_SIZES_OF_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")


def count_blocks(config: Config) -> int:
    count = len(_lone_parts(config)) or config.size("num_hidden_layers")
    if count > _MOST_BLOCKS:
        raise config.error(f"it has {count} blocks, and the limit is {_MOST_BLOCKS}")
    return count


def block(config: Config, index: int, split: Split) -> Iterator[Part]:
    if lone := _lone_parts(config):
        kinds = [lone[index]]
    elif config.get("block_configs"):
        config, kinds = _searched_block(config, index)
    elif config.get("mamba_beside_attention"):
        kinds = [_RECURRENT, _FULL, *_feed_forward(config, index)]
    else:
        kinds = [_mixer(config, index), *_feed_forward(config, index)]
    for kind in kinds:
        own = config.overridden(_own_sizes(config, index, kind))
        if kind in ("mlp", "moe"):
            yield from (mlp if kind == "mlp" else experts)(own, split)
        elif kind in (_RECURRENT, "mamba"):
            yield from recurrent(own, split)
        elif kind.endswith(("attention", "_sparse")):
            yield from attention(own, index, kind, split)
        else:
            yield f"the layers of the kind {kind[:40]!r}"


def _lone_parts(config: Config) -> list[str]:
    """Give each block's kind, if the blocks have one part each, as Nemotron-H's do."""
    if pattern := config.get("hybrid_override_pattern"):
        return [_LETTERS.get(letter, letter) for letter in str(pattern)]
    kinds = list(map(str, config.listed("layer_types") or []))
    return kinds if {"mlp", "moe"} & set(kinds) else []


def _mixer(config: Config, index: int) -> str:
    if kind := config.of_block("layer_types", index):
        return str(kind)
    if (linear := config.table("linear_attn_config").listed("kda_layers")) is not None:
        return _RECURRENT if index + 1 in linear else _FULL
    if (is_full := config.of_block("attn_type_list", index)) is not None:
        return _FULL if is_full else _RECURRENT
    if (is_sliding := config.of_block("hybrid_layer_pattern", index)) is not None:
        return _SLIDING if is_sliding else _FULL
    if (full := config.listed("attn_layer_indices")) or "attn_layer_indices" in config.defaults:
        return _FULL if index in (full or []) else _RECURRENT
    if interval := config.count("full_attention_interval"):
        return _RECURRENT if (index + 1) % interval else _FULL
    if period := config.count("attn_layer_period"):
        return _FULL if index % period == config.count("attn_layer_offset") else _RECURRENT
    if (full := config.listed("full_attn_idxs")) is not None:
        return _FULL if index in full else "conv"
    if interval := config.count("global_interval"):
        return _SLIDING if (index + 1) % interval and index + 1 < count_blocks(config) else _FULL
    return _FULL


def _feed_forward(config: Config, index: int) -> list[str]:
    if (beside := config.get("enable_moe_block")) is not None:
        return ["mlp", "moe"] if beside else ["mlp"]
    return ["moe" if config.count("num_experts") > 1 and _has_experts(config, index) else "mlp"]


def _has_experts(config: Config, index: int) -> bool:
    if kind := config.of_block("mlp_layer_types", index):
        return bool(kind != "dense")
    if (is_sparse := config.of_block("moe_layer_freq", index)) is not None:
        return bool(is_sparse)
    if (sparse := config.listed("moe_layers")) is not None:
        return index in sparse
    if sparse := config.get("moe_layers_enum"):
        numbers = sparse if isinstance(sparse, list) else str(sparse).split(",")
        return index in [config.whole(number, "moe_layers_enum", least=0) for number in numbers]
    if period := config.count("expert_layer_period"):
        return index % period == config.count("expert_layer_offset")
    last = config.get("moe_layer_end_index")
    return (
        index >= config.count("first_k_dense_replace")
        and (last in (None, -1) or index <= config.count("moe_layer_end_index"))
        and index % config.size("moe_layer_freq", 1) == 0
        and (index + 1) % config.size("decoder_sparse_step", 1) == 0
        and index not in (config.listed("mlp_only_layers") or [])
    )


def _own_sizes(config: Config, index: int, kind: str) -> Fields:
    """Give the fields in which this block differs from the top-level ones."""
    own = {key: config.of_block(key, index) for key in _MAY_BE_LISTS}
    own["num_attention_heads"] = config.of_block("num_attention_heads_per_layer", index)
    own |= _sliding_sizes(config) if kind == _SLIDING else _global_sizes(config)
    shared = config.count("num_kv_shared_layers")
    if shared and index >= count_blocks(config) - shared:
        own["reuses_kv"] = True
        if config.get("use_double_wide_mlp"):
            own["intermediate_size"] = 2 * config.size("intermediate_size")
    by_block = config.table("per_layer_config")
    for key in by_block.given:
        own |= by_block.table(key).given if key.lstrip("0") == str(index).lstrip("0") else {}
    return {key: value for key, value in own.items() if value is not None}


def _sliding_sizes(config: Config) -> Fields:
    own, other = {}, config.table("attention_other_setting")
    if factor := config.count("sliding_kv_factor"):
        own["num_key_value_heads"] = factor * config.size("num_key_value_heads")
    stated = {key: config.get(f"swa_{key}") or other.get(key) for key in _SIZES_OF_HEADS}
    return own | {key: size for key, size in stated.items() if size}


def _global_sizes(config: Config) -> Fields:
    own = {"head_dim": config.get("global_head_dim")}
    if config.get("attention_k_eq_v"):
        own["num_key_value_heads"] = config.get("num_global_key_value_heads")
        own["keys_are_values"] = True
    return own


def _searched_block(config: Config, index: int) -> tuple[Config, list[str]]:
    """Give a block's config and the kinds of its parts, after an architecture search.

    The search has sized, replaced or removed each part.
    """
    own = config.within(config.of_block("block_configs", index), "block_configs")
    heads, ffn = own.table("attention"), own.table("ffn")
    sizes, kinds = {}, []
    for part, kind in ((heads, _FULL), (ffn, "mlp")):
        if not part.given:
            raise own.guess("a block has no attention or no ffn")
        if not part.get("no_op"):
            kinds.append("linear stand-in" if part.get("replace_with_linear") else kind)
    if _FULL in kinds:
        every = config.size("num_attention_heads")
        sizes["num_key_value_heads"] = every // heads.size("n_heads_in_group")
    if "mlp" in kinds:
        sizes["intermediate_size"] = _searched_width(ffn, config.size("hidden_size"))
    return config.overridden(sizes), kinds


def _searched_width(ffn: Config, hidden: int) -> int:
    multiple = ffn.get("ffn_mult")
    if not isinstance(multiple, int | float) or not 0 < multiple < 1000:
        return ffn.size("intermediate_size")
    return 256 * math.ceil(int(2 * multiple * hidden / 3) / 256)
