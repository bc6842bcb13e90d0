"""How FP4 codes and block scales lie in memory."""

import torch
from torch import Tensor

from narrowbench.harness.formats.blocks import tiled, untiled

_TILE = (128, 4)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def pack_nibbles(codes: Tensor) -> Tensor:
    """Pack 4-bit codes two to a byte.

    Element 2i is the low nibble of byte i. An odd last element is paired with zero.
    """
    codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
    return codes[:, 0::2] | codes[:, 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(1)


def swizzle(scales: Tensor) -> Tensor:
    """Lay one-byte scales out for Blackwell's tensor cores, flat and padded with zeros.

    Tiles of 128 x 4 follow in row-major order. Within one, (r, c) is at byte
    16 (r mod 32) + 4 (r div 32) + c.
    """
    tiles: Tensor = tiled(scales.view(torch.uint8), _TILE).unflatten(1, (4, 32))
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(scales.dtype)


def unswizzle(swizzled: Tensor, rows: int, columns: int) -> Tensor:
    """Undo `swizzle`. The input's own shape is nominal, and its padding is ignored."""
    tile_rows, tile_columns = -(-rows // _TILE[0]), -(-columns // _TILE[1])
    tiles = swizzled.view(torch.uint8).reshape(tile_rows, tile_columns, 32, 4, 4)
    linear = untiled(tiles.permute(0, 3, 2, 1, 4).flatten(1, 2), (rows, columns))
    return linear.view(swizzled.dtype)
