"""What the kernels share on the host: checking the input, and covering it with tiles."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.kernels.packed import INTERPRETED

# Offsets within a tile of up to 256 rows must fit 32 bits.
MAX_SIDE = 1 << 22


@dataclass(frozen=True)
class KernelTile:
    rows: int
    columns: int
    warps: int
    group: int = 1  # How many tiles go down before the next goes across.
    span: int = 8  # How many neighbours in a row one thread takes.

    def grid(self, m: int, k: int) -> tuple[int]:
        return (-(-m // (self.rows * self.group)) * self.group * -(-k // self.columns),)

    @property
    def options(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "columns": self.columns,
            "group": self.group,
            "span": self.span,
            "num_warps": self.warps,
        }


def require_castable(x: Tensor, m_multiple: int, k_multiple: int) -> tuple[int, int]:
    """Raise unless `x` is a dense 16-bit matrix, with sides in these multiples. Give M and K."""
    if x.ndim != 2 or x.dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"x must be a BF16 or FP16 matrix, not {tuple(x.shape)} of {x.dtype}")
    require_dense("x", x)
    for name, side, multiple in zip("MK", x.shape, (m_multiple, k_multiple), strict=True):
        require_side(name, side, multiple)
    return x.shape[0], x.shape[1]


def require_side(name: str, side: int, multiple: int) -> None:
    if side % multiple or not 0 < side <= MAX_SIDE:
        raise ValueError(f"{name} must be a multiple of {multiple} up to 2^22; it is {side}")


def require_dense(name: str, x: Tensor) -> None:
    if not x.is_contiguous() or x.data_ptr() % 16:
        raise ValueError(f"{name} must be contiguous, and aligned to 16 bytes")


def on_device_of(x: Tensor, *others: Tensor) -> AbstractContextManager[Any]:
    """Make x's GPU the current one, or raise if the tensors are not all on it.

    Triton launches on the current GPU, wherever its arguments lie.
    """
    if strays := [other.device for other in others if other.device != x.device]:
        raise ValueError(f"the tensors must be on one device, not on {x.device} and {strays[0]}")
    if not (x.is_cuda or INTERPRETED.value):
        raise ValueError(f"this kernel needs tensors on an NVIDIA GPU, not on {x.device}")
    return torch.cuda.device(x.device) if x.device.type == "cuda" else nullcontext()
