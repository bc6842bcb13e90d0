"""Give a GPU's memory back between cells."""

import gc

import torch

_SPARE_BYTES = 3 << 30


class DeviceMemory:
    def __init__(self, device: torch.device) -> None:
        self._is_gpu, self._held = device.type == "cuda", 0

    def collect(self) -> None:
        """Collect garbage if the GPU memory in use has grown much.

        An engine's layer refers to itself, and Python's collector cannot see how large it is.
        """
        if not self._is_gpu:
            return
        self._held = min(self._held, torch.cuda.memory_allocated())
        if torch.cuda.memory_allocated() > self._held + _SPARE_BYTES:
            gc.collect()
            self._held = torch.cuda.memory_allocated()

    def trim(self) -> None:
        """Empty torch's memory pool, but only if it is large.

        Allocating afresh is slow, but so is poisoning a large pool before every checked call.
        """
        if self._is_gpu and torch.cuda.memory_reserved() > _SPARE_BYTES:
            torch.cuda.empty_cache()
