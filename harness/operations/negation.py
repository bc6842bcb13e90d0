"""The change for operations whose answer follows the sign of their live operand."""

import torch
from torch import Tensor


def negated(operand: Tensor) -> Tensor:
    """Flip every sign bit, which works for types that torch cannot negate."""
    size, result = operand.element_size(), operand.clone()
    # Plain bytes hold two FP4 codes.
    sign_bits = 0x88 if operand.dtype == torch.uint8 else 0x80
    result.view(torch.uint8)[..., size - 1 :: size] ^= sign_bits
    return result
