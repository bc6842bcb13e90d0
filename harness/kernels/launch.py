"""What the casts share on the host: checking the input, and covering it with tiles."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Offsets within a tile of up to 256 rows must fit 32 bits.
MAX_SIDE = 1 << 22


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    warps: int
    group: int = 1  # How many tiles go down before the next goes across.

    def grid(self, m: int, k: int) -> tuple[int]:
        return (-(-m // (self.rows * self.group)) * self.group * -(-k // self.columns),)

    @property
    def options(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "columns": self.columns,
            "group": self.group,
            "num_warps": self.warps,
        }


def require_castable(x: Tensor, m_multiple: int, k_multiple: int) -> tuple[int, int]:
    """Give M and K."""
    if x.ndim != 2 or x.dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"x must be a BF16 or FP16 matrix, not {tuple(x.shape)} of {x.dtype}")
    if not x.is_contiguous() or x.data_ptr() % 16:
        raise ValueError("x must be contiguous, and aligned to 16 bytes")
    for name, side, multiple in zip("MK", x.shape, (m_multiple, k_multiple), strict=True):
        if side % multiple or not 0 < side <= MAX_SIDE:
            raise ValueError(f"{name} must be a multiple of {multiple} up to 2^22; it is {side}")
    return x.shape[0], x.shape[1]


def converts_fp8(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.get_device_capability(x.device) >= (8, 9)
