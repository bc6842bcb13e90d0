"""The work that a kernel has to do for a layer, in bytes and in arithmetic.

A *kernel* is named by a format and a kind of work, such as `fp8-block dense`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from narrowbench.harness.records.kv_formats import KV_FORMATS
from narrowbench.reports.analysis.advice.memory import bits_of

DENSE, EXPERTS = "dense", "moe"
DECODE, PREFILL, LATENT = "decode attention", "prefill attention", "latent decode attention"
# For each weight. INT4 has a 16-bit scale for each group, and the other formats' scales are few.
_SCALE_BITS = {"mxfp4": 8 / 32, "nvfp4": 8 / 16}
# A score's exponential and rescaling take about as long as this many operations of a product.
_SOFTMAX_FLOPS = 96
_TILE_HEADS = (
    64  # A decode multiplies this many query heads at once, even if fewer share a KV head.
)


class Work(NamedTuple):
    bytes: float  # That its products stream from memory, while they multiply.
    flops: float
    other_bytes: float  # That smaller kernels move, before and after the products.
    # What one more row in each tile costs. Tiles are seldom full.
    flops_of_a_row: float
    bytes_of_a_row: float = 0


def kernel_name(format: str, kind: str) -> str:
    return f"{format} {kind}"


def attention_kind(case: Mapping[str, Any]) -> str:
    return PREFILL if case["q"] > 1 else LATENT if case.get("latent") else DECODE


def bytes_of_a_weight(format: str, case: Mapping[str, Any]) -> float:
    scale_bits = 16 / case.get("group_size", 128) if format == "int4" else _SCALE_BITS.get(format)
    return (bits_of(format) + (scale_bits or 0)) / 8


def work_of(kernel: str, case: Mapping[str, Any]) -> Work:
    format, _, kind = kernel.partition(" ")
    return {DENSE: _dense, EXPERTS: _experts}.get(kind, _attention)(format, case)


def _dense(format: str, case: Mapping[str, Any]) -> Work:
    m, n, k = case["m"], case["n"], case["k"]
    cast = 3 * m * k if format == "fp8-block" else 0  # Only its lone layer has the cast.
    streamed = n * k * bytes_of_a_weight(format, case) + 2 * m * (n + k)
    return Work(streamed, 2 * m * n * k, cast, 2 * n * k)


def _experts(format: str, case: Mapping[str, Any]) -> Work:
    m, n, k, experts = (case[axis] for axis in ("m", "n", "k", "experts"))
    top_k = case["top_k"] / case.get("ep_size", 1)  # A token's other experts are on other GPUs.
    used, weights = experts * (1 - (1 - top_k / experts) ** m), 3 * n * k
    return Work(
        used * weights * bytes_of_a_weight(format, case) + m * top_k * (6 * n + 4 * k),
        2 * m * top_k * weights,
        m * top_k * (6 * n + 4 * k),  # The activation, the casts, and each token's sum.
        2 * used * weights,
    )


def _attention(format: str, case: Mapping[str, Any]) -> Work:
    m, q, context, size = (case[axis] for axis in ("m", "q", "context", "head_dim"))
    heads, kv_heads, latent = case["heads"], case["kv_heads"], case.get("latent")
    window = min(case.get("window") or context, context)
    token_bytes = KV_FORMATS[format].token_bytes(kv_heads, size, is_latent=bool(latent))
    of_a_score = 2 * (size + (latent or size)) + _SOFTMAX_FLOPS
    written = 2 * m * q * token_bytes
    if q == 1:
        of_a_key = m * max(heads, _TILE_HEADS * kv_heads) * of_a_score
        return Work(m * window * token_bytes, window * of_a_key, written, of_a_key, m * token_bytes)
    scores = _scores(context, window) - _scores(context - q, window)
    streamed = m * (min(context, window + q) * token_bytes + 4 * q * heads * size)
    return Work(streamed, m * scores * heads * of_a_score, written, m * q * heads * of_a_score)


def _scores(tokens: float, window: float) -> float:
    """Count the keys that so many first tokens of a sequence see, between them."""
    growing = min(tokens, window)
    return growing * (growing + 1) / 2 + (tokens - growing) * window
