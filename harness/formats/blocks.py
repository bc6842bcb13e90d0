"""Cut a matrix into the blocks that share a scale."""

import torch
from torch import Tensor


def tiled(x: Tensor, block: tuple[int, int]) -> Tensor:
    """Zero-pad to whole blocks, indexed as (block row, row, block column, column)."""
    padding = (0, -x.shape[1] % block[1], 0, -x.shape[0] % block[0])
    x = (torch.nn.functional.pad(x, padding) if any(padding) else x).contiguous()
    return x.view(x.shape[0] // block[0], block[0], x.shape[1] // block[1], block[1])


def untiled(tiles: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tiles.flatten(2, 3).flatten(0, 1)[: shape[0], : shape[1]].contiguous()


def block_amax(tiles: Tensor) -> Tensor:
    """Give the largest magnitude in each block. NaN is kept."""
    return tiles.abs().amax(dim=(1, 3))


def per_tile(scales: Tensor) -> Tensor:
    return scales[:, None, :, None]


def scaled(values: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    return untiled(tiled(values, block) * per_tile(scales), values.shape)
