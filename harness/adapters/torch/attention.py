"""Paged attention in plain torch."""

import math

import torch
from torch import Tensor

from narrowbench.harness.adapters import Needs, Prepared, version_of
from narrowbench.harness.adapters.common.paged_cache import filled_caches, to_cache, write_slots
from narrowbench.harness.operations.attention_reference import AttentionInputs
from narrowbench.harness.records.kv_formats import KV_FORMATS

_DECODABLE = [name for name, form in KV_FORMATS.items() if not form.total_limit]
_QUERIES_AT_ONCE = 256
_EMULATED = "emulated: gathers and decodes each sequence's pages inside the timed call"


@Needs(values={"kv_format": _DECODABLE})
def emulated(inputs: AttentionInputs) -> Prepared:
    layer, caches = inputs.layer, filled_caches(inputs)
    head = inputs.kv_heads, inputs.head_dim

    def run() -> Tensor:
        slots, outputs = inputs.new_slots(), []
        for cache, x, scale in zip(caches, (inputs.k, inputs.v), layer.scales, strict=False):
            assert x is not None
            write_slots(cache, slots, to_cache(x.view(-1, *head), layer.kv_format, scale))
        rows = zip(
            inputs.q.split(inputs.new_tokens),
            inputs.page_table,
            inputs.lengths.tolist(),
            strict=True,
        )
        for q, pages, length in rows:
            read = [
                x.view(torch.uint8)[pages].view(x.dtype).flatten(0, 1)[:length].float() * scale
                for x, scale in zip(caches, layer.scales, strict=False)
            ]
            keys, values = read[0], read[0][..., : layer.latent] if layer.latent else read[1]
            places = torch.arange(length - len(q), length, device=q.device)
            chunks = zip(q.split(_QUERIES_AT_ONCE), places.split(_QUERIES_AT_ONCE), strict=True)
            outputs += [_attend(inputs, own, at, keys, values) for own, at in chunks]
        return torch.cat(outputs)

    return Prepared(run, library=version_of("torch"), notes=(_EMULATED,))


def _attend(
    inputs: AttentionInputs, q: Tensor, places: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    layer, back = inputs.layer, places[:, None] - torch.arange(len(keys), device=q.device)
    heads = q.float().unflatten(1, (inputs.kv_heads, -1, inputs.head_dim)).permute(1, 2, 0, 3)
    scores = heads @ keys.permute(1, 2, 0)[:, None] * inputs.softmax_scale
    scores.masked_fill_((back < 0) | (back >= (layer.window or len(keys))), -math.inf)
    if layer.sinks is not None:
        sinks = layer.sinks.float().view(inputs.kv_heads, -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], dim=3)
    weights = scores.softmax(dim=3)[..., : len(keys)]
    output: Tensor = weights @ values.transpose(0, 1)[:, None]
    return output.permute(2, 0, 1, 3).flatten(1).bfloat16()
