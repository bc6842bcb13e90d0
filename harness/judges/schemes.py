"""What the cast judge needs to know of each block format."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowbench.harness.formats import mx, nvfp4
from narrowbench.harness.formats.elements import E2M1, E4M3, Element, power_of_two

# Kernels use float32 and approximate reciprocals, so they may take a near tie either way.
FLOAT32_SLACK = 2.0**-18


@dataclass(frozen=True)
class CastScheme:
    element: Element
    block_size: int
    scale_dtype: torch.dtype
    scale_for: Callable[[Tensor], Tensor]  # From a block's amax. It never falls as amax rises.
    decode_scales: Callable[[Tensor], Tensor] = Tensor.double
    # Some libraries raise smaller scales to this, to avoid dividing by zero.
    scale_floor: float = 0.0
    # The relative error that a kernel's arithmetic may have before it rounds.
    slack: float = FLOAT32_SLACK
    # Dividing by such a scale does not round, so the codes get no slack.
    exact_division: bool = False
    column_major_scales: bool = False


# vLLM and SGLang take amax to be at least 1e-10, which gives a scale just under 2^-42.
FP8_ROWS = CastScheme(
    E4M3,
    128,
    torch.float32,
    lambda amax: amax / E4M3.largest,
    scale_floor=2.0**-42,
    column_major_scales=True,
)
NVFP4 = CastScheme(
    E2M1, nvfp4.BLOCK_SIZE, torch.float8_e4m3fn, nvfp4.block_scales, scale_floor=2.0**-6
)


def mx_scheme(element: Element, scaling: str, block_size: int) -> CastScheme:
    return CastScheme(
        element,
        block_size,
        torch.uint8,
        lambda amax: power_of_two(mx.block_exponents(element, amax, scaling)),
        mx.decode_e8m0,
        # FLOOR reads an exponent and multiplies by a power of two. Neither rounds.
        slack=0.0 if scaling == "floor" else FLOAT32_SLACK,
        exact_division=True,
    )
