"""The narrow float types, and exact rounding to them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from narrowbench.harness.formats.layouts import pack_nibbles, unpack_nibbles

E8M0_BIAS = 127  # A scale of 2 ** e is stored as the byte e + 127.
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def power_of_two(exponents: Tensor) -> Tensor:
    """Build the float64 from its bits: `pow` and `ldexp` are not exact on every device."""
    return ((exponents.long() + 1023) << 52).view(torch.float64)


@dataclass(frozen=True)
class Element:
    mantissa_bits: int
    min_exponent: int  # That of the smallest normal value.
    largest: float

    def round(self, values: Tensor, noise: Tensor | None = None) -> Tensor:
        """Round float64 values to this type's, saturating.

        Ties go to even. With `noise`, uniform in [0, 1), a value goes to either neighbour with
        the probability that keeps its mean. A cast by torch would round twice, through float32.
        """
        size = values.abs().clamp_max_(self.largest)
        exponent = (torch.frexp(size).exponent - 1).clamp_min_(self.min_exponent)
        spacing = power_of_two(exponent - self.mantissa_bits)
        steps = size.div_(spacing)
        steps = steps.round_() if noise is None else steps.floor() + (noise < steps.frac())
        return steps.mul_(spacing).copysign_(values)

    def encode(self, rounded: Tensor) -> Tensor:
        """Store a matrix of this type's values: E4M3 as torch's type, E2M1 two to a byte."""
        if self == E4M3:
            return rounded.to(torch.float8_e4m3fn)
        codes = torch.bucketize(rounded.abs(), rounded.new_tensor(_E2M1_MAGNITUDES))
        return pack_nibbles((codes + 8 * rounded.signbit()).to(torch.uint8))

    def decode(self, data: Tensor, columns: int) -> Tensor:
        if self == E4M3:
            return data.double()
        magnitudes = data.new_tensor(_E2M1_MAGNITUDES, dtype=torch.float64)
        return torch.cat([magnitudes, -magnitudes])[unpack_nibbles(data)[:, :columns].long()]


E4M3 = Element(mantissa_bits=3, min_exponent=-6, largest=448.0)
E2M1 = Element(mantissa_bits=1, min_exponent=0, largest=6.0)
