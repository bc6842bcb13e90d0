"""The format definitions in rational arithmetic, over the values that ml_dtypes gives each type."""

import bisect
from fractions import Fraction

import ml_dtypes
import numpy as np


def _magnitudes(dtype, count):
    return [Fraction(float(value)) for value in np.arange(count, dtype=np.uint8).view(dtype)]


E4M3 = _magnitudes(ml_dtypes.float8_e4m3fn, 127)
E2M1 = _magnitudes(ml_dtypes.float4_e2m1fn, 8)


def nearest(value, grid):
    above = min(bisect.bisect_left(grid, abs(value)), len(grid) - 1)
    code = min({max(above - 1, 0), above}, key=lambda c: (abs(grid[c] - abs(value)), c % 2))
    return grid[code] if value >= 0 else -grid[code]


def to_float32(values):
    with np.errstate(over="ignore"):
        return np.array([float(value) for value in values]).astype(np.float32).tolist()


def mx(block, grid, scaling):
    block = [Fraction(value) for value in block]
    amax, scale = max(map(abs, block)), Fraction(1, 2**127)
    # FLOOR keeps amax under twice the type's largest power of two.
    limit = 512 if grid is E4M3 else 8
    while amax / scale >= limit if scaling == "floor" else amax / scale > grid[-1]:
        scale *= 2
    return to_float32(nearest(value / scale, grid) * scale for value in block)


def nvfp4(block, global_scale):
    block, g = [Fraction(value) for value in block], Fraction(global_scale)
    scale = nearest(g * max(map(abs, block)) / 6, E4M3)
    return to_float32(scale and nearest(value * g / scale, E2M1) * scale / g for value in block)
