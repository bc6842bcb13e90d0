"""A model's attention layers, with their windows and the size of their cache."""

from collections import Counter
from dataclasses import dataclass, replace

from narrowbench.harness.records.kv_formats import KV_FORMATS
from narrowbench.matrix.catalog.models.architectures import Architecture
from narrowbench.matrix.catalog.models.config import Config
from narrowbench.matrix.catalog.models.parts import AttentionPart, Part

_FULL, _SLIDING = "full_attention", "sliding_attention"
# Each says for every block whether it has a window.
_PATTERNS = ("layer_types", "hybrid_layer_pattern", "global_interval")


@dataclass(frozen=True, kw_only=True)
class AttentionLayer:
    name: str
    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    latent: int = 0
    has_sinks: bool = False
    has_own_cache: bool = True
    count: int = 1

    @property
    def sizes(self) -> dict[str, int]:
        return {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}

    @property
    def fields(self) -> dict[str, int | str]:
        """Give those that it uses, under the names that --set has for them."""
        own: dict[str, int | str] = {"window": self.window, "latent": self.latent}
        own["sinks"] = "yes" if self.has_sinks else ""
        return {name: value for name, value in own.items() if value}

    def token_bytes(self, kv_format: str = "bf16") -> int:
        """Give the bytes that one token takes in the cache of one such layer."""
        size = KV_FORMATS[kv_format].token_bytes(
            self.kv_heads, self.head_dim, is_latent=bool(self.latent)
        )
        return size if self.has_own_cache else 0


def attention_layers(
    config: Config, architecture: Architecture, parts: list[list[Part]]
) -> tuple[list[AttentionLayer], list[str]]:
    """Give the distinct layers with their counts, and what is left out."""
    modules = (name for naming in architecture.namings for name in naming.modules)
    has_sinks = any("sink" in name for name in modules)
    counts, left_out = Counter[AttentionLayer](), []
    for index, part in (
        (i, x) for i, own in enumerate(parts) for x in own if isinstance(x, AttentionPart)
    ):
        window = _window(config, architecture, index, part.kind)
        if part.unmeasured or isinstance(window, str):
            left_out.append(
                f"some attention itself and its cache, since {part.unmeasured or window}"
            )
            continue
        name = "latent attention" if part.latent else "window attention" if window else "attention"
        sizes = {"heads": part.heads, "kv_heads": part.kv_heads, "head_dim": part.head_dim}
        own = {"window": window, "latent": part.latent}
        counts[
            AttentionLayer(
                name=name, **sizes, **own, has_sinks=has_sinks, has_own_cache=part.has_own_cache
            )
        ] += 1
    if (
        counts
        and "attn_logit_softcapping" in architecture.fields
        and config.get("attn_logit_softcapping")
    ):
        left_out.append("the cap on attention's logits")
    return [replace(layer, count=count) for layer, count in counts.items()], left_out


def _window(config: Config, architecture: Architecture, index: int, kind: str) -> int | str:
    """Give the tokens that a block's queries see, 0 for all, or else why that is not known."""
    if kind not in (_FULL, _SLIDING):
        return f"it is of the kind {kind[:40]!r}"
    size = config.get("sliding_window") if "sliding_window" in architecture.fields else None
    if "use_sliding_window" in architecture.fields and not config.get("use_sliding_window"):
        size = None
    size = size if type(size) is int and size > 0 else 0
    if kind == _SLIDING:
        return size or "its window is not stated"
    if any(map(config.get, _PATTERNS)):
        return 0
    if "attention_chunk_size" in architecture.fields and config.get("attention_chunk_size"):
        return "it is in chunks"
    is_uniform = "layer_types" not in architecture.fields or "has_uniform_window" in config.defaults
    if not size or is_uniform:
        return size
    has_pattern = "sliding_window_pattern" in config.defaults
    if has_pattern and (interval := config.count("sliding_window_pattern")):
        return size if (index + 1) % interval else 0
    return "no layer_types says which blocks have a window"
