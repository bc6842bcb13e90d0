"""A helper module, which travels with the folder."""

import os

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")


@triton.jit
def scale_rows(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Bring each row's largest magnitude to 448, which is E4M3's. Give the scales too."""
    scale = tl.maximum(tl.max(tl.abs(values), axis=1), 1e-10) / 448.0
    return values / scale[:, None], scale


@triton.jit
def to_e4m3(values: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        # The interpreter's conversion loses a carry, and turns 31.9 into 16. So round first:
        # adding a number whose last bit is one step of E4M3 drops the bits below that.
        power = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        large = tl.maximum(power, 2.0**-6) * (1.5 * 2.0**20)
        values = (values + large) - large
    return values.to(tl.float8e4nv)
