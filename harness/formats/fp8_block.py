"""E4M3 elements with one float32 scale for each block."""

from dataclasses import dataclass

import torch
from torch import Tensor

from narrowbench.harness.formats.blocks import block_amax, per_tile, scaled, tiled, untiled
from narrowbench.harness.formats.elements import E4M3

_MANTISSA_MASK = 0x007FFFFF


@dataclass(frozen=True)
class Fp8BlockTensor:
    data: Tensor
    scales: Tensor  # Decode multipliers, one for each block.
    block: tuple[int, int]

    def dequantize(self) -> Tensor:
        return scaled(self.data.float(), self.scales, self.block)


def quantize_fp8_block(
    x: Tensor, *, block: tuple[int, int] = (1, 128), scales: str = "float32"
) -> Fp8BlockTensor:
    """Quantise to E4M3, with one float32 scale for each block.

    Edge blocks may be partial. A block that holds NaN or infinity decodes to NaN.
    """
    _validate(block, scales)
    block = (block[0], block[1])
    tiles = tiled(x.float(), block)
    amax = block_amax(tiles)
    # CUDA divides by a Python number through its reciprocal, which can differ by one bit.
    multipliers = amax / torch.full_like(amax, E4M3.largest)
    multipliers = multipliers.clamp_min(torch.finfo(torch.float32).tiny)
    if scales == "pow2":
        multipliers = _round_up_to_power_of_two(multipliers)
    values = (tiles / per_tile(multipliers)).clamp_(-E4M3.largest, E4M3.largest)
    return Fp8BlockTensor(untiled(values, x.shape).to(torch.float8_e4m3fn), multipliers, block)


def _validate(block: tuple[int, int], scales: str) -> None:
    is_pair = isinstance(block, tuple | list) and len(block) == 2
    if not is_pair or not all(isinstance(side, int) and side > 0 for side in block):
        raise ValueError(f"block must be two positive integers, not {block!r}")
    if scales not in ("float32", "pow2"):
        raise ValueError(f"scales must be 'float32' or 'pow2', not {scales!r}")


def _round_up_to_power_of_two(values: Tensor) -> Tensor:
    bits = (values.view(torch.int32) + _MANTISSA_MASK) & ~_MANTISSA_MASK
    return torch.where(values.isnan(), values, bits.view(torch.float32))
