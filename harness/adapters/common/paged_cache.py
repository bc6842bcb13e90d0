"""A paged KV cache in plain tensors, for torch's attention and for users' kernels."""

import torch
from torch import Tensor

from narrowbench.harness.formats.kv_cache import STORED_AS, as_cached, encode
from narrowbench.harness.operations.attention_reference import PAGE, AttentionInputs


def to_cache(x: Tensor, kv_format: str, scale: float) -> Tensor:
    """Give what is stored for these heads. A format with scales of its own is stored decoded."""
    return encode(x, kv_format, scale) if kv_format in STORED_AS else as_cached(x, kv_format)


def write_slots(cache: Tensor, slots: Tensor, stored: Tensor) -> None:
    # Not every release of torch can scatter FP8.
    cache.flatten(0, 1).view(torch.uint8)[slots] = stored.contiguous().view(torch.uint8)


def filled_caches(inputs: AttentionInputs) -> list[Tensor]:
    """Give the key cache and, but for MLA, the value cache, as pages x 128 x KV heads x D."""
    layer, sequences = inputs.layer, inputs.sequences
    size = sequences.page_count, PAGE, inputs.kv_heads, inputs.head_dim
    dtype = STORED_AS.get(layer.kv_format, torch.float32)
    caches = [inputs.q.new_zeros(size, dtype=dtype) for _ in range(1 if layer.latent else 2)]
    for slots, *parts in sequences.history():
        for cache, x, scale in zip(caches, parts, layer.scales, strict=False):
            write_slots(cache, slots, to_cache(x, layer.kv_format, scale))
    return caches
