"""Reference quantisers: the judge of every vendor. They give the same bits on any device."""

from typing import Any

from torch import Tensor

from harness.formats.fp8_block import Fp8BlockTensor, quantize_fp8_block

_QUANTIZERS = {"fp8-block": quantize_fp8_block}


def quantize(x: Tensor, format: str, **options: Any) -> Fp8BlockTensor:
    """Quantise the matrix `x`. The result's `dequantize()` gives float32.

    "fp8-block" takes `block=(1, 128)` and `scales="float32"` or `"pow2"`.
    """
    if format not in _QUANTIZERS:
        raise ValueError(f"unknown format {format!r}; choose from {', '.join(_QUANTIZERS)}")
    return _QUANTIZERS[format](x, **options)
