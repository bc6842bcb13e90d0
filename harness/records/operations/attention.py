"""Attention over a paged KV cache.

Each of `m` sequences has `context` tokens, of which the last `q` are new. So `q` is 1 in decode,
all of `context` in a prefill, and in between after a cached prefix.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from narrowbench.harness.records.kv_formats import KV_FORMATS
from narrowbench.harness.records.operations.description import Description

# How a captured tensor's name ends. Its rows are tokens, each with its query, key and value.
_CAPTURED = re.compile(r"\.heads_(\d{1,4})\.kv_heads_(\d{1,4})\.head_dim_(\d{1,4})$")


def _flaw(case: Mapping[str, Any]) -> str | None:
    if case["q"] > case["context"]:
        return "context counts the new tokens too, so q cannot be more"
    if case["heads"] % case["kv_heads"]:
        return "kv_heads must divide heads"
    if (latent := case.get("latent")) and (case["kv_heads"] > 1 or latent >= case["head_dim"]):
        return "latent attention has one KV head, which is wider than its latent part"
    return None


def _footprint(case: Mapping[str, Any]) -> float:
    """Count the keys and values, the caches made of them, and the references."""
    cache = 4 * case["m"] * case["context"] * case["kv_heads"] * case["head_dim"]
    return float(4 * cache + 40 * case["m"] * case["q"] * case["heads"] * case["head_dim"])


def _captured_shapes(name: str, rows: int, columns: int) -> list[dict[str, int]]:
    """Give a captured sequence's shapes: as one prefill, and as the decode of its last token."""
    if not (found := _CAPTURED.search(name)):
        return []
    heads, kv_heads, size = map(int, found.groups())
    sizes = {"context": rows, "heads": heads, "kv_heads": kv_heads, "head_dim": size}
    fits = kv_heads and columns == (heads + 2 * kv_heads) * size and not heads % kv_heads
    return [{"m": 1, "q": q, **sizes} for q in dict.fromkeys((1, rows)) if fits]


_LAYER: dict[str, tuple[int | str, ...]] = {
    "window": (0,),  # The tokens that a query sees, with its own. 0 is all.
    "sinks": ("no", "yes"),
    "latent": (0,),  # Of MLA: how much of a key is also the value.
    "lengths": ("equal", "uneven"),
    "inputs": ("gaussian", "outliers"),
}
_OPTIONAL: dict[str, Mapping[str, str]] = {x: {} for x in ("window", "sinks", "latent", "lengths")}
_attention = partial(
    Description,
    builder="harness.operations.attention:attention",
    axes=("m", "q", "context", "heads", "kv_heads", "head_dim"),
    rate="bytes",
    # Kernels are compiled for the heads, so only the lengths vary.
    probe_shapes={
        "small": {"m": 3, "q": 1, "context": 300},
        "prefill": {"m": 2, "q": 200, "context": 200},
        "cached-prefix": {"m": 2, "q": 37, "context": 337},
    },
    flaw=_flaw,
    footprint=_footprint,
    tensor_shapes=_captured_shapes,
)

DESCRIPTIONS = [
    _attention(
        name="attention",
        title="Attention of new tokens, which are first written to a paged KV cache",
        axes_note="Each of M sequences has that context, of which Q tokens are new.",
        error_note="A right kernel that rounds the query to an FP8 cache's type is about 4% off. "
        "Where only its kernel can decode a format, that kernel's figure includes quantising.",
        fields={"kv_format": tuple(KV_FORMATS), "kv_scales": ("unit", "calibrated"), **_LAYER},
        optional={"kv_scales": {"kv_format": "fp8"}, **_OPTIONAL},
        arguments=(
            *("q", "k", "v", "k_cache", "v_cache", "k_scale", "v_scale", "page_table", "lengths"),
            *("softmax_scale", "window", "sinks", "latent"),
        ),
    ),
    _attention(
        name="bf16-attention",
        title="Attention with an unquantised cache",
        fields=_LAYER,
        optional=_OPTIONAL,
        yardstick="BF16",
    ),
]
