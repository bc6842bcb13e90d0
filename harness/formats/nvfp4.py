"""NVFP4: E2M1 elements, an E4M3 scale for each 16, and one float32 scale for the tensor.

A product of two float32 values is exact in float64, and no quotient here lies close enough to
a tie for float64 to move it there. So the codes are those of exact arithmetic.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowbench.harness.base.inputs import uniform
from narrowbench.harness.formats.blocks import block_amax, per_tile, scaled, tiled, untiled
from narrowbench.harness.formats.elements import E2M1, E4M3

BLOCK_SIZE = 16
_BLOCK = (1, BLOCK_SIZE)


@dataclass(frozen=True)
class Nvfp4Tensor:
    data: Tensor  # Two codes a byte.
    scales: Tensor  # E4M3, not swizzled.
    global_scale: Tensor  # The encode scale: decoding divides by it.
    columns: int

    def dequantize(self) -> Tensor:
        values = scaled(E2M1.decode(self.data, self.columns), self.scales.double(), _BLOCK)
        return (values / self.global_scale.double()).float()


def quantize_nvfp4(
    x: Tensor,
    *,
    global_scale: float | Tensor | None = None,
    rounding: str = "nearest",
    seed: int = 0,
) -> Nvfp4Tensor:
    """Quantise to NVFP4.

    Stochastic rounding applies to the elements. Block scales always round to nearest.
    """
    if rounding not in ("nearest", "stochastic"):
        raise ValueError(f"rounding must be 'nearest' or 'stochastic', not {rounding!r}")
    encode_scale = default_global_scale(x) if global_scale is None else _given_scale(global_scale)
    encode_scale = encode_scale.to(x.device)
    tiles = tiled(x.double(), _BLOCK) * encode_scale.double()
    scales = block_scales(block_amax(tiles))

    values = untiled(torch.where(per_tile(scales > 0), tiles / per_tile(scales), 0), x.shape)
    rows, columns = x.shape
    is_stochastic = rounding == "stochastic"
    noise = uniform(rows, columns, f"rounding/{seed}", x.device) if is_stochastic else None
    return Nvfp4Tensor(
        E2M1.encode(E2M1.round(values, noise)), E4M3.encode(scales), encode_scale, columns
    )


def block_scales(amax: Tensor) -> Tensor:
    """Give each block's E4M3 scale.

    `amax` is float64, and already multiplied by the global scale.
    """
    # CUDA divides by a Python number through its reciprocal, which can differ by one bit.
    scales = E4M3.round(amax / torch.full_like(amax, E2M1.largest))
    return scales.masked_fill_(~amax.isfinite(), math.nan)


def default_global_scale(x: Tensor) -> Tensor:
    """Give the scale that maps the largest finite magnitude to the top of the range.

    So NaN spoils only its own block.
    """
    amax = x.abs().nan_to_num(nan=0, posinf=0).max().item() if x.numel() else 0
    scale = E4M3.largest * E2M1.largest / amax if amax else 1.0
    return torch.tensor(min(scale, torch.finfo(torch.float32).max), dtype=torch.float32)


def _given_scale(given: float | Tensor) -> Tensor:
    scale = torch.as_tensor(given).detach().float()
    if scale.numel() != 1 or not 0 < scale.item() < math.inf:
        raise ValueError(f"global_scale must be one positive, finite float32, not {given!r}")
    return scale.reshape(()).clone()
