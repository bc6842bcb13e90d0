"""Engines' expert layers, kept for as long as their weights are.

Loading one takes longer than timing it, and a server too runs one layer at every number of tokens.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from narrowbench.harness.operations.expert_reference import MoeInputs

_Layer = TypeVar("_Layer")
_MOST_OF_MEMORY = 0.3
_LAYERS: dict[int, dict[Hashable, Any]] = {}  # By the identity of their weights.


def cached_layer(inputs: MoeInputs, key: Hashable, load: Callable[[], _Layer]) -> _Layer:
    """Give the layer that `load` has made of these weights, or else load it."""
    if (weights := id(inputs.experts)) not in _LAYERS:
        _LAYERS[weights] = {}
        weakref.finalize(inputs.experts, _LAYERS.pop, weights)
    own, key = _LAYERS[weights], (key, inputs.top_k, inputs.routing.experts)
    if key in own:
        layer: _Layer = own[key]
    else:
        layer = load()
        if _has_spare_memory(inputs.x.device):
            own[key] = layer
    return layer


def _has_spare_memory(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    free, total = torch.cuda.mem_get_info(device)
    spare = free + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return spare > (1 - _MOST_OF_MEMORY) * total
