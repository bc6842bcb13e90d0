"""Read all that takes a server's memory and time from a checkpoint, beyond its blocks' layers."""

import math

from narrowbench.harness.records.advice_request import AskedLayer
from narrowbench.matrix.catalog.models.config import Config, decoder_config, nested_configs
from narrowbench.matrix.catalog.models.feed_forward import has_gate
from narrowbench.matrix.catalog.models.layers import Checkpoint, Layer, ModelShard
from narrowbench.matrix.catalog.models.recurrent import state_elements, state_itemsize
from narrowbench.reports.analysis.estimate.model import WholeModel

USUAL_VOCABULARY = 150_000
# How the names of left-out parts begin: those that this module adds, and those that nothing sizes.
_ADDED = ("the embedding and", "the routers", "the vision encoder", "the per-layer inputs")
_UNSIZED = ("some attention", "the compressed", "the linear attention or", "the layers of the kind")
_LATENT_SIZES = {320, 512, 576}  # For any other, vLLM caches every head's keys and values.


def whole_model(checkpoint: Checkpoint, share: ModelShard) -> WholeModel:
    chain = nested_configs(checkpoint.config, checkpoint.place)
    decoder, outer = decoder_config(chain, checkpoint.place), Config(checkpoint.place, chain[0], {})
    hidden = decoder.size("hidden_size")
    words = math.ceil(decoder.size("vocab_size", USUAL_VOCABULARY) / share.tp_size)
    stated = [x["tie_word_embeddings"] for x in chain if "tie_word_embeddings" in x]
    is_tied = stated[-1] if stated else decoder.get("tie_word_embeddings")
    vision = _encoder_weights(outer.table("vision_config")) // share.tp_size
    inputs = _per_layer_weights(decoder, hidden) * share.blocks // share.tp_size
    states = {x: size for x in share.layers if (size := state_elements(decoder, x.name, x.k))}
    left_out = [x for x in (*share.left_out, *share.attention_left_out) if not x.startswith(_ADDED)]
    if outer.get("vision_config"):
        left_out.append("the vision encoder's time" if vision else "the vision encoder")
    if inputs:
        left_out.append("the per-layer inputs' time")
    if sizes := {x.head_dim for x in share.attention if x.latent} - _LATENT_SIZES:
        left_out.append(f"some attention, whose latent size of {min(sizes)} an engine may expand")
    if states:
        left_out.append("the arithmetic inside the linear attention or Mamba layers")
    return WholeModel(
        name=share.name,
        tp_size=share.tp_size,
        ep_size=share.ep_size,
        blocks=share.blocks,
        hidden=hidden,
        layers=list(map(_weighted, share.layers)),
        attention=[
            AskedLayer(
                name=layer.name,
                kind="attention",
                format=_kv_format(checkpoint.quantization_config),
                count=layer.count,
                case=layer.sizes | layer.fields | {"owns_cache": int(layer.has_own_cache)},
            )
            for layer in share.attention
        ],
        routers=[
            _bf16("router", x.experts * share.ep_size, hidden, x.count)
            for x in share.layers
            if x.experts
        ],
        head=_bf16("output head", words, hidden, 1),
        other_bytes=2 * (vision + inputs + (0 if is_tied else words * hidden)),
        state_layers=sum(layer.count for layer in states),
        state_elements=sum(layer.count * size for layer, size in states.items()),
        state_itemsize=state_itemsize(decoder),
        most_tokens=checkpoint.most_tokens,
        left_out=left_out,
    )


def unsized(model: WholeModel) -> list[str]:
    """Name the left-out parts that would take much memory or time."""
    return [part for part in model.left_out if part.startswith(_UNSIZED)]


def _kv_format(quantisation: Config) -> str:
    """Give the cache's format under the default flags. A checkpoint may ask for FP8."""
    is_stated = quantisation.get("kv_cache_quant_algo") == "FP8"
    return "fp8" if is_stated or quantisation.get("kv_cache_scheme") else "bf16"


def _weighted(layer: Layer) -> AskedLayer:
    case: dict[str, int | str] = {"n": layer.served_n, "k": layer.k}
    if layer.experts and layer.top_k:
        case |= {"experts": layer.experts, "top_k": layer.top_k, "ep_size": layer.ep_size or 1}
    # Two matrices count as three narrower ones.
    if layer.activation and not has_gate(layer.activation):
        case["n"] = 2 * layer.served_n // 3
    if layer.group_size:
        case["group_size"] = layer.group_size
    return AskedLayer(
        name=layer.name, kind=layer.kind, format=layer.format, count=layer.count, case=case
    )


def _bf16(name: str, n: int, k: int, count: int) -> AskedLayer:
    return AskedLayer(name=name, kind="dense", format="bf16", count=count, case={"n": n, "k": k})


def _per_layer_weights(decoder: Config, hidden: int) -> int:
    """Count a block's own embedding and its three projections, which the small Gemmas have."""
    words = decoder.count("vocab_size_per_layer_input")
    return decoder.count("hidden_size_per_layer_input") * (words + 3 * hidden)


def _encoder_weights(config: Config) -> int:
    """Count a vision transformer's weights, or give 0 if its config does not size them."""
    width, blocks = config.count("embed_dim") or config.count("hidden_size"), config.count("depth")
    inner = config.count("intermediate_size", 4 * width)
    return (blocks or config.count("num_hidden_layers")) * (4 * width + 2 * inner) * width
