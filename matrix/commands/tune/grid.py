"""The tiles that are worth a try, for one engine, format and GPU."""

import itertools
from dataclasses import dataclass

from narrowbench.harness.records.tiles import Tile

# The values that the engines' own tuners take.
AXES: dict[str, tuple[int, ...]] = {
    "m": (16, 32, 64, 128, 256),
    "n": (32, 64, 128, 256),
    "k": (64, 128, 256),
    "group": (1, 16, 32, 64),
    "warps": (4, 8),
    "stages": (2, 3, 4, 5),
}
_SCALE_BLOCK = 128
# Hopper's fastest instructions take this many rows, so such a tile can win while mostly empty.
_WARP_GROUP_ROWS = 64
_THREADS_IN_WARP, _REGISTERS_EACH = 32, 255


@dataclass(frozen=True, kw_only=True)
class Limits:
    format: str
    shared_bytes: int | None = None
    capability: str | None = None


def grid(limits: Limits, tokens: int) -> list[Tile]:
    every = (Tile(*values) for values in itertools.product(*AXES.values()))
    # No expert gets more rows than there are tokens.
    tallest = max(_WARP_GROUP_ROWS, 1 << (tokens - 1).bit_length())
    return [tile for tile in every if tile.m <= tallest and _fits(tile, limits)]


def _fits(tile: Tile, limits: Limits) -> bool:
    # Over a deeper tile, SGLang reads one scale for two blocks. vLLM cuts the tile short.
    if limits.format == "fp8-block" and tile.k > _SCALE_BLOCK:
        return False
    # The pipeline holds at least this much. A tile that needs more in fact fails as it loads.
    held = (tile.stages - 1) * (tile.m + tile.n) * tile.k * (2 if limits.format == "bf16" else 1)
    if limits.shared_bytes and held > limits.shared_bytes:
        return False
    # Sums that spill from the registers take minutes to compile. sm100 has a memory for them.
    sums_each = tile.m * tile.n // (_THREADS_IN_WARP * tile.warps)
    return sums_each <= _REGISTERS_EACH or (limits.capability or "").startswith("10.")
