"""Fill memory with 0xFF, which is NaN in every float format, so unwritten outputs show."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_POISON = 0xFF
_M_PERTURB = -6
# The largest request that torch's CUDA allocator serves from its pool of small blocks.
_SMALL_REQUEST = 1 << 20
_USUAL_POOL = 0, 0


def poison_outputs(raw: Any) -> None:
    """Spoil what a call returned, in case the next call hands back the same buffers."""
    for tensor in tensors_in(raw):
        whole_storage(tensor).fill_(_POISON)


def tensors_in(raw: Any) -> list[Tensor]:
    if isinstance(raw, tuple | list):
        return [tensor for item in raw for tensor in tensors_in(item)]
    return [raw] if isinstance(raw, Tensor) else []


def whole_storage(tensor: Tensor) -> Tensor:
    """View a tensor's whole storage as bytes."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def poison_free_memory(device: torch.device, output_sizes: list[int]) -> None:
    """Spoil what `torch.empty` will return next, which may be another kernel's right answer."""
    # The CPU allocator cannot list its free blocks, but reuses those of the same size first.
    sizes = _free_cuda_blocks() if device.type == "cuda" else output_sizes * 4
    # Largest first and all held at once, so that each request takes the block it was cut for.
    held = [torch.empty(size, dtype=torch.uint8, device=device) for size in sorted(sizes)[::-1]]
    for block in held:
        block.fill_(_POISON)


@contextmanager
def poisoning_new_memory(device: torch.device) -> Iterator[None]:
    """Have glibc spoil each block that it hands out, on a CPU. It uses the byte's complement."""
    set_option = ctypes.CDLL(None).mallopt if device.type == "cpu" else lambda *_: None
    set_option(_M_PERTURB, 0x100 | _POISON ^ 0xFF)
    try:
        yield
    finally:
        set_option(_M_PERTURB, 0)


def _free_cuda_blocks() -> list[int]:
    """Give the sizes of the free blocks that `torch.empty` can get.

    Asking for another stream's or a graph's would allocate as much anew, before every call.
    """
    sizes, own = [], (torch.cuda.current_stream().cuda_stream, _USUAL_POOL)
    for segment in torch.cuda.memory_snapshot():
        if (segment["stream"], tuple(segment["segment_pool_id"])) != own:
            continue
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                continue
            size = block["size"]
            while segment["segment_type"] == "small" and size > _SMALL_REQUEST:
                sizes.append(_SMALL_REQUEST)
                size -= _SMALL_REQUEST
            sizes.append(size)
    return sizes
