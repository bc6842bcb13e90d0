"""Whether a model fits the GPU. Measuring its layers one at a time does not show that."""

from narrowbench.harness.records.advice_request import AdviceRequest, AskedLayer

_BITS = {"bf16": 16, "mxfp4": 4, "nvfp4": 4, "int4": 4}  # The other formats are FP8.
# An engine leaves about a tenth of the memory alone, and its KV cache must fit in the rest.
_MOST_OF_MEMORY = 0.9


def weight_bytes(question: AdviceRequest) -> int:
    """Give a lower bound on one GPU's weights: the measured layers alone, without their scales."""
    layers = (layer for layer in question.layers if layer.op)
    return sum(x.count * _elements(x) * _BITS.get(x.format, 8) for x in layers) // 8


def fills_the_gpu(weights: int, memory: int) -> bool:
    return weights > _MOST_OF_MEMORY * memory


def _elements(layer: AskedLayer) -> int:
    """Count a layer's weights. An expert has three matrices: gate, up and down."""
    matrices = 3 * int(layer.case["experts"]) if layer.kind == "moe" else 1
    return matrices * int(layer.case["n"]) * int(layer.case["k"])
