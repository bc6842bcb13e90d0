"""Reference quantisers: the judge of every vendor. They give the same bits on any device."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from narrowbench.harness.formats.elements import E2M1, E4M3
from narrowbench.harness.formats.fp8_block import quantize_fp8_block
from narrowbench.harness.formats.mx import quantize_mx
from narrowbench.harness.formats.nvfp4 import quantize_nvfp4


class Quantized(Protocol):
    def dequantize(self) -> Tensor: ...


_QUANTIZERS: dict[str, Callable[..., Quantized]] = {
    "fp8-block": quantize_fp8_block,
    "mxfp8": functools.partial(quantize_mx, E4M3),
    "mxfp4": functools.partial(quantize_mx, E2M1),
    "nvfp4": quantize_nvfp4,
}


def quantize(x: Tensor, format: str, **options: Any) -> Quantized:
    """Quantise the matrix `x` to an FP8, MX or NVFP4 format, with the reference quantiser.

    The result's `dequantize()` gives float32, in the shape of `x`. The options are:

    "fp8-block": block=(1, 128), scales="float32" or "pow2".
    "mxfp8", "mxfp4": scaling="floor" or "rceil", dim=0 (along rows) or 1, block_size=32.
    "nvfp4": global_scale=None, rounding="nearest" or "stochastic", seed=0.
    """
    if format not in _QUANTIZERS:
        raise ValueError(f"unknown format {format!r}; choose from {', '.join(_QUANTIZERS)}")
    _, *known = inspect.signature(_QUANTIZERS[format]).parameters
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"{format} has no option {unknown[0]!r}; it takes {', '.join(known)}")
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch.Tensor, not {type(x).__name__}")
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"x must be float32, bfloat16 or float16, not {x.dtype}")
    if x.ndim != 2:
        raise ValueError(f"x must be a matrix, but its shape is {tuple(x.shape)}")
    return _QUANTIZERS[format](x.detach(), **options)
