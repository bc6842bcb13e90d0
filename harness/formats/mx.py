"""MXFP8 and MXFP4: a power-of-two scale for each run of values."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowbench.harness.formats.blocks import block_amax, per_tile, scaled, tiled, untiled
from narrowbench.harness.formats.elements import E8M0_BIAS, Element, power_of_two

_NAN_BYTE = 255


@dataclass(frozen=True)
class MxTensor:
    """A matrix in MXFP8 or MXFP4.

    With dim=1, `data` and `scales` describe the transpose, so that blocks are contiguous.
    """

    data: Tensor
    scales: Tensor  # E8M0 bytes.
    element: Element
    block_size: int
    dim: int
    columns: int

    def dequantize(self) -> Tensor:
        values = self.element.decode(self.data, self.columns)
        decoded = scaled(values, decode_e8m0(self.scales), (1, self.block_size)).float()
        return decoded.T if self.dim == 1 else decoded


def quantize_mx(
    element: Element, x: Tensor, *, scaling: str = "floor", dim: int = 0, block_size: int = 32
) -> MxTensor:
    """Quantise to `element`, with a power-of-two scale for each block.

    FLOOR may clip a block's largest values. RCEIL takes the least scale that clips none.
    """
    if scaling not in ("floor", "rceil"):
        raise ValueError(f"scaling must be 'floor' or 'rceil', not {scaling!r}")
    if dim not in (0, 1):
        raise ValueError(f"dim must be 0 (blocks along rows) or 1 (down columns), not {dim!r}")
    if not isinstance(block_size, int) or block_size < 1:
        raise ValueError(f"block_size must be a positive integer, not {block_size!r}")
    x = x.T if dim == 1 else x
    tiles = tiled(x.double(), (1, block_size))
    amax = block_amax(tiles)
    exponent = block_exponents(element, amax, scaling)
    finite = amax.isfinite()
    values = torch.where(per_tile(finite), tiles / per_tile(power_of_two(exponent)), 0)
    return MxTensor(
        data=element.encode(element.round(untiled(values, x.shape))),
        scales=torch.where(finite, exponent + E8M0_BIAS, _NAN_BYTE).to(torch.uint8),
        element=element,
        block_size=block_size,
        dim=dim,
        columns=x.shape[1],
    )


def block_exponents(element: Element, amax: Tensor, scaling: str) -> Tensor:
    """Give the exponent of each block's scale.

    Comparing mantissas is exact, where a logarithm or a division would round.
    """
    mantissa, exponent = torch.frexp(amax)
    top_mantissa, top_exponent = math.frexp(element.largest)
    exponent = exponent - top_exponent
    if scaling == "rceil":
        exponent += mantissa > top_mantissa
    return torch.where(amax == 0, -E8M0_BIAS, exponent).clamp_(-E8M0_BIAS, E8M0_BIAS)


def decode_e8m0(scale_bytes: Tensor) -> Tensor:
    return power_of_two(scale_bytes.long() - E8M0_BIAS).masked_fill_(
        scale_bytes == _NAN_BYTE, math.nan
    )
