"""The random Hadamard transform of NVFP4 training, which spreads outliers over a block."""

import torch
from torch import Tensor

SIZE = 16
# Bit i is set where element i is negated. This is TransformerEngine's fixed mask.
_SIGN_MASK = 0xD7E8
SIGNS = [-1 if _SIGN_MASK >> index & 1 else 1 for index in range(SIZE)]


def hadamard_transform(x: Tensor, *, inverse: bool = False) -> Tensor:
    """Turn each run v of 16 values along a row into v D H / 4, in float32.

    D holds the signs, and H[i][j] is -1 to the number of bits that i and j share. Sums are taken
    in float64 and in a fixed order, so every device gives the same bits.
    """
    if x.shape[-1] % SIZE:
        raise ValueError(f"the row length must be a multiple of {SIZE}, not {x.shape[-1]}")
    signs = x.new_tensor(SIGNS)
    runs = x.double().reshape(-1, SIZE)
    runs = _butterflies(runs) * signs if inverse else _butterflies(runs * signs)
    return (runs / 4).float().reshape(x.shape)


def _butterflies(runs: Tensor) -> Tensor:
    for distance in (1, 2, 4, 8):
        low, high = runs.unflatten(1, (-1, 2, distance)).unbind(2)
        runs = torch.stack([low + high, low - high], dim=2).flatten(1)
    return runs
