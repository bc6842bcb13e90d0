"""The values of a matrix that a checkpoint stores quantised."""

from collections.abc import Mapping

import torch
from torch import Tensor

from narrowbench.harness.formats.elements import E2M1, E8M0_BIAS, power_of_two
from narrowbench.harness.records.tensors import Packing

_INT4_ZERO = 8
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble that holds each of a word's values.


def dequantize_stored(
    packing: Packing, pieces: Mapping[str, Tensor], shape: tuple[int, int], block: tuple[int, int]
) -> Tensor:
    """Give float32. Each `block` of the matrix has one scale."""
    rows, columns = shape
    codes, zeros, scales = _unpacked(packing, pieces)
    down = torch.arange(rows) // block[0]
    across = pieces["groups"].long() if "groups" in pieces else torch.arange(columns) // block[1]

    def spread(grid: Tensor) -> Tensor:
        return grid.reshape(-1, -(-columns // block[1]))[down][:, across]

    values = codes[:, :columns].float()
    if zeros is not None:
        values = values - spread(zeros.float())
    if scales.dtype == torch.uint8:
        scales = power_of_two(scales.long() - E8M0_BIAS)
    scales = scales.float()
    if "factor" in pieces:
        scales = scales * pieces["factor"].float().reshape(())
    if "divisor" in pieces:
        scales = scales / pieces["divisor"].float().reshape(())
    return values * spread(scales)


def _unpacked(
    packing: Packing, pieces: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Give the codes, zero points and scales, each with the matrix's rows first."""
    codes, zeros, scales = pieces["codes"], pieces.get("zeros"), pieces["scales"]
    match packing:
        case "e2m1":
            every_byte = E2M1.decode(torch.arange(256, dtype=torch.uint8)[:, None], 2).float()
            return every_byte[codes.view(torch.uint8).int()].flatten(1), None, scales
        case "int4":
            if zeros is not None:
                zeros = _nibbles(zeros.T).T[: len(codes)] - _INT4_ZERO
            return _nibbles(codes) - _INT4_ZERO, zeros, scales
        case "gptq":  # It stores each zero point less one.
            return _nibbles(codes.T), (_nibbles(pieces["zeros"]).T + 1) % 16, scales.T
        case "awq":
            return _nibbles(codes, _AWQ_ORDER).T, _nibbles(pieces["zeros"], _AWQ_ORDER).T, scales.T
    return codes, zeros, scales


def _nibbles(words: Tensor, order: list[int] | None = None) -> Tensor:
    shifts = 4 * torch.tensor(order or range(8), dtype=torch.int32)
    return (words[..., None] >> shifts & 15).flatten(1)
