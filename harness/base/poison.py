"""Fill memory with 0xFF, which is NaN in every float format, so unwritten outputs show."""

from typing import Any

import torch
from torch import Tensor

_POISON = 0xFF
# The largest request that torch's CUDA allocator serves from its pool of small blocks.
_SMALL_REQUEST = 1 << 20


def poison_outputs(raw: Any) -> None:
    """Spoil what a call returned, in case the next call hands back the same buffers."""
    if isinstance(raw, Tensor):
        raw.new_empty(0, dtype=torch.uint8).set_(raw.untyped_storage()).fill_(_POISON)
    elif isinstance(raw, tuple | list):
        for item in raw:
            poison_outputs(item)


def poison_free_memory(device: torch.device, output_sizes: list[int]) -> None:
    """Spoil what `torch.empty` will return next, which may be another kernel's right answer."""
    # The CPU allocator cannot list its free blocks, but reuses those of the same size first.
    sizes = _free_cuda_blocks() if device.type == "cuda" else output_sizes * 4
    # Largest first and all held at once, so that each request takes the block it was cut for.
    held = [torch.empty(size, dtype=torch.uint8, device=device) for size in sorted(sizes)[::-1]]
    for block in held:
        block.fill_(_POISON)


def _free_cuda_blocks() -> list[int]:
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                continue
            size = block["size"]
            while segment["segment_type"] == "small" and size > _SMALL_REQUEST:
                sizes.append(_SMALL_REQUEST)
                size -= _SMALL_REQUEST
            sizes.append(size)
    return sizes
