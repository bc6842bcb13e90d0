"""Lay INT4 weights out as compressed-tensors, GPTQ and AWQ store them."""

import torch
from torch import Tensor

from narrowbench.harness.formats.layouts import pack_nibbles, unpack_nibbles
from narrowbench.harness.formats.weights import INT4_ZERO, Weights

# Which of eight neighbours each nibble of an AWQ word holds.
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def stored(weights: Weights) -> dict[str, Tensor]:
    """Give a checkpoint's tensors by their names, for one matrix or for a stack."""
    data, scales, zeros = weights.data, weights.scales, weights.zeros
    assert scales is not None
    if weights.scheme == "gptq":
        groups = torch.arange(2 * data.shape[-1], device=data.device) // weights.form.block[1]
        return {
            "qweight": data.view(torch.int32).mT,
            "scales": scales.mT,
            # It stores one less than the zero point.
            "qzeros": _words(torch.full_like(scales.mT, INT4_ZERO - 1, dtype=torch.uint8)),
            "g_idx": groups.int().expand(*data.shape[:-2], -1),
        }
    if weights.scheme == "awq":
        assert zeros is not None
        nibbles = unpack_nibbles(data.flatten(0, -2)).view(*data.shape[:-1], -1)
        qweight, qzeros = (
            _words(x.mT.unflatten(-1, (-1, 8))[..., _AWQ_ORDER].flatten(-2))
            for x in (nibbles, zeros)
        )
        return {"qweight": qweight, "scales": scales.mT, "qzeros": qzeros}
    own = {} if zeros is None else {"weight_zero_point": _words(zeros.mT).mT}
    return {"weight_packed": data.view(torch.int32), "weight_scale": scales, **own}


def _words(nibbles: Tensor) -> Tensor:
    """Pack each eight of the last axis into an int32, the first in the lowest bits."""
    packed = pack_nibbles(nibbles.reshape(1, -1)).flatten().view(torch.int32)
    return packed.view(*nibbles.shape[:-1], -1)
