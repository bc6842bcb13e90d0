"""Random matrices for the check. Unlike the timed inputs, they follow the run's seed."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Generator, Tensor

Size = Sequence[int]


def normal(size: Size, generator: Generator) -> Tensor:
    return torch.randn(*size, generator=generator, device=generator.device)


def normal_like(x: Tensor, generator: Generator) -> Tensor:
    """Draw normal values about as large as `x`, so that the scales chosen for it still fit."""
    typical = x.abs().mean(dtype=torch.float32).item()
    gain = 2.0 ** round(math.log2(typical)) if 0 < typical < math.inf else 1.0
    limit = torch.finfo(x.dtype).max
    return normal(x.shape, generator).mul_(gain).clamp_(-limit, limit).to(x.dtype)


def choices(values: Iterable[float], size: Size, generator: Generator) -> Tensor:
    table = torch.tensor(list(values), dtype=torch.float32, device=generator.device)
    picks = torch.randint(
        len(table), tuple(size), generator=generator, device=table.device, dtype=torch.int32
    )
    return table.index_select(0, picks.view(-1)).view(picks.shape)


def by_block(values: Iterable[float], size: Size, block: Size, generator: Generator) -> Tensor:
    """Give each block one of `values`. A size of 1 broadcasts."""
    down, across = (-(-length // side) for length, side in zip(size, block, strict=True))
    picks = choices(values, (down, 1, across, 1), generator).expand(-1, block[0], -1, block[1])
    return picks.reshape(down * block[0], -1)[: size[0], : size[1]]


def powers(lowest: int, highest: int) -> list[float]:
    return [2.0**exponent for exponent in range(lowest, highest + 1)]
