"""Whether a model fits the GPU. Measuring its layers one at a time does not show that."""

import math

from narrowbench.harness.records.advice_request import AskedLayer

_BITS = {"bf16": 16, "fp16": 16, "mxfp4": 4, "nvfp4": 4, "int4": 4}  # The other formats are FP8.
# An engine leaves about a tenth of the memory alone, and its KV cache must fit in the rest.
_MOST_OF_MEMORY = 0.85


def weight_bytes(layers: list[AskedLayer]) -> int:
    """Give the bytes of the measured layers' weights, without their scales."""
    weighted = (layer for layer in layers if layer.op and layer.kind != "attention")
    return sum(x.count * elements(x) * bits_of(x.format) for x in weighted) // 8


def bits_of(format: str) -> int:
    return _BITS.get(format, 8)


def pipeline_stages(weights: int, memory: int) -> int:
    return max(1, math.ceil(weights / (_MOST_OF_MEMORY * memory)))


def elements(layer: AskedLayer) -> int:
    """Count a layer's weights. An expert has three matrices: gate, up and down."""
    matrices = 3 * int(layer.case["experts"]) if layer.kind == "moe" else 1
    return matrices * int(layer.case["n"]) * int(layer.case["k"])
