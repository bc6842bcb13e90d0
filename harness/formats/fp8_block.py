"""E4M3 elements with one float32 scale for each block."""

from dataclasses import dataclass

import torch
from torch import Tensor

E4M3_MAX = 448.0
_MANTISSA_MASK = 0x007FFFFF


@dataclass(frozen=True)
class Fp8BlockTensor:
    data: Tensor
    scales: Tensor  # Decode multipliers, one for each block.
    block: tuple[int, int]

    def dequantize(self) -> Tensor:
        tiles = _tiled(self.data.float(), self.block)
        return _untiled(tiles * self.scales[:, None, :, None], self.data.shape)


def quantize_fp8_block(
    x: Tensor, *, block: tuple[int, int] = (1, 128), scales: str = "float32"
) -> Fp8BlockTensor:
    """Edge blocks may be partial. A block that holds NaN or infinity decodes to NaN."""
    _validate(x, block, scales)
    block = (block[0], block[1])
    tiles = _tiled(x.detach().float(), block)
    amax = tiles.abs().amax(dim=(1, 3))
    # CUDA divides by a Python number through its reciprocal, which can differ by one bit.
    multipliers = amax / torch.full_like(amax, E4M3_MAX)
    multipliers = multipliers.clamp_min(torch.finfo(torch.float32).tiny)
    if scales == "pow2":
        multipliers = _round_up_to_power_of_two(multipliers)
    scaled = (tiles / multipliers[:, None, :, None]).clamp_(-E4M3_MAX, E4M3_MAX)
    return Fp8BlockTensor(_untiled(scaled, x.shape).to(torch.float8_e4m3fn), multipliers, block)


def _validate(x: Tensor, block: tuple[int, int], scales: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch.Tensor, not {type(x).__name__}")
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"x must be float32, bfloat16 or float16, not {x.dtype}")
    if x.ndim != 2:
        raise ValueError(f"x must be a matrix, but its shape is {tuple(x.shape)}")
    is_pair = isinstance(block, tuple | list) and len(block) == 2
    if not is_pair or not all(isinstance(side, int) and side > 0 for side in block):
        raise ValueError(f"block must be two positive integers, not {block!r}")
    if scales not in ("float32", "pow2"):
        raise ValueError(f"scales must be 'float32' or 'pow2', not {scales!r}")


def _round_up_to_power_of_two(values: Tensor) -> Tensor:
    bits = (values.view(torch.int32) + _MANTISSA_MASK) & ~_MANTISSA_MASK
    return torch.where(values.isnan(), values, bits.view(torch.float32))


def _tiled(x: Tensor, block: tuple[int, int]) -> Tensor:
    """Zero-pad to whole blocks, indexed as (block row, row, block column, column)."""
    padding = (0, -x.shape[1] % block[1], 0, -x.shape[0] % block[0])
    x = (torch.nn.functional.pad(x, padding) if any(padding) else x).contiguous()
    return x.view(x.shape[0] // block[0], block[0], x.shape[1] // block[1], block[1])


def _untiled(tiles: Tensor, shape: torch.Size) -> Tensor:
    return tiles.flatten(2, 3).flatten(0, 1)[: shape[0], : shape[1]].contiguous()
