"""The projections of softmax attention, fused and shared as vLLM and SGLang do."""

from collections.abc import Iterator

from narrowbench.matrix.catalog.models.config import Config
from narrowbench.matrix.catalog.models.parts import AttentionPart, Linear, Part, Split

_PARENT = "self_attn"
_SPARSE = "it is sparse"
_HEADS = "{} attention heads"


def attention(config: Config, index: int, kind: str, split: Split) -> Iterator[Part]:
    if config.count("o_lora_rank"):
        yield from _compressed(config, split)
    elif config.count("kv_lora_rank"):
        yield from _latent(config, kind, split)
        yield from _indexer(config, index)
    else:
        yield from _grouped(config, kind, split)


def _grouped(config: Config, kind: str, split: Split) -> Iterator[Part]:
    hidden, every = config.size("hidden_size"), config.size("num_attention_heads")
    size = config.size("head_dim", hidden // every)
    value_size = config.size("v_head_dim", size)
    heads = split.share(every, _HEADS)
    groups = config.size("num_key_value_heads", 1 if config.get("multi_query") else every)
    groups = split.share_or_copy(groups, "{} KV heads")

    queries = heads * size * (2 if config.get("attn_output_gate") else 1)
    rows = {"q_proj|qkv_proj": queries}
    if not config.get("reuses_kv"):
        rows["k_proj|qkv_proj"] = groups * size
        # Where values equal keys, a server loads the keys' weight twice.
        values = "k_proj" if config.get("keys_are_values") else "v_proj|qkv_proj"
        rows[values] = groups * value_size
    yield Linear("qkv" if len(rows) > 1 else "query", _PARENT, rows, hidden)
    if config.get("separate_attention_gate"):
        yield Linear("attention gate", _PARENT, {"gate_proj|g_proj": heads * value_size}, hidden)
    yield Linear("attention output", _PARENT, {"o_proj": hidden}, heads * value_size)
    unmeasured = "its values are narrower than its keys" if value_size != size else None
    if config.get("sparse_attention_config") or config.count("index_n_heads"):
        unmeasured = _SPARSE
        yield "the sparse attention's indexer"
    yield AttentionPart(kind, heads, groups, size, 0, not config.get("reuses_kv"), unmeasured)


def _latent(config: Config, kind: str, split: Split) -> Iterator[Part]:
    """Give the parts of multi-head latent attention (MLA).

    Every GPU has the whole of the projections into the latent spaces.
    """
    hidden = config.size("hidden_size")
    heads = split.share(config.size("num_attention_heads"), _HEADS)
    rank, query_rank = config.size("kv_lora_rank"), config.count("q_lora_rank")
    plain, rotary = config.size("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    values, queries = config.size("v_head_dim"), heads * (plain + rotary)
    latent = {"kv_a_proj_with_mqa|fused_qkv_a_proj": rank + rotary}
    if query_rank:
        yield Linear(
            "q_a and kv_a", _PARENT, {"q_a_proj|fused_qkv_a_proj": query_rank} | latent, hidden
        )
        yield Linear("q_b", _PARENT, {"q_b_proj": queries}, query_rank)
    else:
        yield Linear("query", _PARENT, {"q_proj": queries}, hidden)
        yield Linear("kv_a", _PARENT, latent, hidden)
    yield Linear("kv_b", _PARENT, {"kv_b_proj": heads * (plain + values)}, rank)
    if config.get("mla_use_output_gate"):
        yield Linear("attention gate", _PARENT, {"g_proj|gate_proj": heads * values}, hidden)
    yield Linear("attention output", _PARENT, {"o_proj": hidden}, heads * values)
    unmeasured = (
        _SPARSE if config.count("index_n_heads") else None if rotary else "it has no rotary part"
    )
    yield AttentionPart(kind, heads, 1, rank + rotary, rank, unmeasured=unmeasured)


def _indexer(config: Config, index: int) -> Iterator[Part]:
    """Give the parts of the indexer, which picks the tokens that sparse attention reads.

    Every GPU has the whole of it.
    """
    if not config.count("index_n_heads") or _borrows_indexer(config, index):
        return
    size, parent = config.size("index_head_dim"), f"{_PARENT}.indexer"
    queries = {"wq_b": config.size("index_n_heads") * size}
    yield Linear("indexer query", parent, queries, config.size("q_lora_rank"))
    yield Linear("indexer key", parent, {"wk": size}, config.size("hidden_size"))
    yield "the indexer's head weights"


def _borrows_indexer(config: Config, index: int) -> bool:
    if kind := config.of_block("indexer_types", index):
        return bool(kind == "shared")
    if pattern := config.get("index_topk_pattern"):
        letter = config.of_block("index_topk_pattern", index) or str(pattern)[index : index + 1]
        return letter == "S"
    position = max(index - config.count("index_skip_topk_offset", 2) + 1, 0)
    return position % config.size("index_topk_freq", 1) != 0


def _compressed(config: Config, split: Split) -> Iterator[Part]:
    """Give the parts of DeepSeek-V4's attention: one head of keys, and an output of low rank."""
    hidden = config.size("hidden_size")
    heads = split.share(config.size("num_attention_heads"), _HEADS)
    size, rank = config.size("head_dim"), config.size("q_lora_rank")
    outputs = split.share(config.size("o_groups"), "{} output groups") * config.size("o_lora_rank")
    yield Linear("q_a and kv", _PARENT, {"q_a_proj|wq_a": rank, "kv_proj|wkv": size}, hidden)
    yield Linear("q_b", _PARENT, {"q_b_proj|wq_b": heads * size}, rank)
    yield Linear("attention output", _PARENT, {"o_b_proj|wo_b": hidden}, outputs)
    yield "the compressed attention itself, and its cache"
    yield "the attention output's first, batched product"
    yield "the attention's compressors and indexer"
