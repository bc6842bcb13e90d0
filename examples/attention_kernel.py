"""Paged attention that is right but slow, as a place to start.

narrowbench run torch --suite attention --kernel examples/attention_kernel.py --quick
"""

from collections.abc import Callable

import torch
from torch import Tensor

import narrowbench


def write_and_read(cache: Tensor, scale: float, new: Tensor, slots: Tensor) -> Tensor:
    """Store one sequence's new tokens in the last of its slots, and decode them all."""
    limit, raw = torch.finfo(cache.dtype).max, cache.flatten(0, 1).view(torch.uint8)
    codes = (new.float() / scale).clamp(-limit, limit).to(cache.dtype)
    raw[slots[-len(new) :]] = codes.view(-1, *cache.shape[2:]).view(torch.uint8)
    return raw[slots].view(cache.dtype).float() * scale


@narrowbench.kernel("attention", "mine/sdpa")
def attention(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: float,
    v_scale: float,
    page_table: Tensor,
    lengths: Tensor,
    softmax_scale: float,
) -> Callable[[], Tensor]:
    new, (_, page, _, size) = len(q) // len(lengths), k_cache.shape

    def sequence(index: int, length: int) -> Tensor:
        own, places = slice(index * new, (index + 1) * new), torch.arange(length, device=q.device)
        slots = page_table[index, places // page].long() * page + places % page
        keys = write_and_read(k_cache, k_scale, k[own], slots)
        values = write_and_read(v_cache, v_scale, v[own], slots)
        output = torch.nn.functional.scaled_dot_product_attention(
            q[own].float().unflatten(1, (-1, size)).transpose(0, 1),
            keys.transpose(0, 1),
            values.transpose(0, 1),
            attn_mask=places <= places[-new:, None],
            scale=softmax_scale,
            enable_gqa=True,
        )
        return output.transpose(0, 1).flatten(1).bfloat16()

    return lambda: torch.cat([sequence(*row) for row in enumerate(lengths.tolist())])
