"""The projections of what hybrid models have in place of attention."""

from collections.abc import Iterator

from narrowbench.matrix.catalog.models.config import Config
from narrowbench.matrix.catalog.models.parts import Linear, Part, Split

_HEADS = "{} linear attention heads"
_ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2}


def recurrent(config: Config, split: Split) -> Iterator[Part]:
    if config.count("linear_num_key_heads"):
        yield from _gated_delta(config, split)
    elif _is_kimi_delta(config):
        yield from _kimi_delta(config, split)
    elif config.count("mamba_num_heads"):
        yield from _mamba2(config, split)
    elif config.get("lightning_attention") or config.get("attn_type_list"):
        yield from _lightning(config, split)
    else:
        yield "the linear attention or Mamba layers"


def state_elements(config: Config, layer: str, width: int) -> int:
    """Give the size of one sequence's state, if this is the output layer of a recurrent block."""
    if layer not in ("linear attention output", "mamba output"):
        return 0
    keys = ("linear_key_head_dim", "linear_head_dim", "ssm_state_size", "head_dim")
    sizes = (config.table("linear_attn_config").count("head_dim"), *map(config.count, keys))
    return width * next(filter(None, sizes), 0)


def state_itemsize(config: Config) -> int | None:
    """Give the bytes of each number in a state, unless the engine chooses them."""
    stated = config.get("mamba_ssm_dtype") or config.get("mamba_ssm_cache_dtype")
    return 4 if _is_kimi_delta(config) else _ITEMSIZES.get(str(stated))


def _is_kimi_delta(config: Config) -> bool:
    return bool(config.get("linear_attn_config") or config.count("linear_num_heads"))


def _lightning(config: Config, split: Split) -> Iterator[Part]:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    width = split.share(heads, _HEADS) * config.size("head_dim", hidden // heads)
    yield Linear("linear attention qkv", "self_attn", {"qkv_proj": 3 * width}, hidden)
    yield Linear("linear attention gate", "self_attn", {"output_gate": width}, hidden)
    yield Linear("linear attention output", "self_attn", {"out_proj": hidden}, width)


def _gated_delta(config: Config, split: Split) -> Iterator[Part]:
    hidden, parent = config.size("hidden_size"), "linear_attn"
    heads = split.share(config.size("linear_num_value_heads"), _HEADS)
    key_heads = split.share(config.size("linear_num_key_heads"), _HEADS)
    keys = key_heads * config.size("linear_key_head_dim")
    values = heads * config.size("linear_value_head_dim")
    inputs = {
        f"in_proj_{letter}|in_proj_qkv|in_proj_qkvz": rows
        for letter, rows in zip("qkv", (keys, keys, values), strict=True)
    }
    inputs["in_proj_z|in_proj_qkvz"] = values
    gates = {"in_proj_b|in_proj_ba": heads, "in_proj_a|in_proj_ba": heads}
    yield Linear("linear attention qkvz", parent, inputs, hidden)
    yield Linear("linear attention gates", parent, gates, hidden)
    yield Linear("linear attention output", parent, {"out_proj": hidden}, values)


def _kimi_delta(config: Config, split: Split) -> Iterator[Part]:
    hidden, parent = config.size("hidden_size"), "self_attn"
    own = config.table("linear_attn_config")
    heads = own.count("num_heads") or config.size("linear_num_heads")
    width = split.share(heads, _HEADS) * (own.count("head_dim") or config.size("linear_head_dim"))
    inputs = dict.fromkeys(("q_proj", "k_proj", "v_proj"), width)
    yield Linear("linear attention qkv", parent, inputs, hidden)
    if own.get("use_full_rank_gate"):
        yield Linear("linear attention gate", parent, {"g_proj": width}, hidden)
    yield Linear("linear attention output", parent, {"o_proj": hidden}, width)
    yield "the linear attention's gates of low rank"


def _mamba2(config: Config, split: Split) -> Iterator[Part]:
    hidden, every = config.size("hidden_size"), config.size("mamba_num_heads")
    heads = split.share(every, "{} Mamba heads")
    if config.get("mamba_head_dim") in (None, "auto"):
        whole = config.count("mamba_d_ssm") or config.size("mamba_expand") * hidden
        width = heads * (whole // every)
    else:
        width = heads * config.size("mamba_head_dim")
    groups = split.share_or_copy(config.size("n_groups"), "{} Mamba groups")
    states = groups * config.size("ssm_state_size")
    yield Linear("mamba input", "mamba", {"in_proj": 2 * width + 2 * states + heads}, hidden)
    yield Linear("mamba output", "mamba", {"out_proj": hidden}, width)
