"""One colour and one marker for each implementation, the same in every report."""

import zlib
from dataclasses import dataclass

from narrowbench.reports.analysis.comparison_rules import EMULATION

# Okabe and Ito's colours, then others that stay apart for colour-blind readers. Each is kept to a
# middle lightness, which shows on white and on near black. The marker says the same again.
COLOURS = [
    *("#0b7fc4", "#d55e00", "#009e73", "#cc79a7", "#c98a00", "#45a5db"),
    *("#8a63d2", "#8f9424", "#d6336c", "#2aa8a8", "#a5703a"),
]
_MARKERS = "osD^vPX<>ph*"
INK = "#767d85"
# A name's place gives its style. They are so ordered that rivals look unlike. Add only to the end.
_KNOWN = """
    vllm/deepgemm flashinfer/groupwise flashinfer/cute-dsl sglang/flashinfer-cutlass
    vllm/humming flashinfer/groupwise-trtllm sglang/cutlass sglang/fused torch/cublas
    vllm/cutlass flashinfer/blockscale flashinfer/cudnn transformer-engine/cuda
    narrowbench/triton vllm/triton vllm/b12x sgl-kernel/cutlass sgl-kernel/cuda torchao/triton
    sglang/default sglang/humming sglang/marlin sglang/triton-kernels vllm/default
    torch/tinygemm sglang/flashinfer-mxfp4 torch/cutlass vllm/marlin vllm/flashinfer-cutedsl
    flashinfer/cutlass vllm/machete torch/eager flashinfer/cuda torchao/compiled vllm/cuda
    sglang/deepgemm flashinfer/trtllm vllm/flashinfer-cutlass sglang/flashinfer-cutedsl
    torch/compiled sglang/triton torchao/cuda sglang/unfused flashinfer/b12x vllm/fused
    vllm/unfused vllm/flashinfer-trtllm sglang/jit sglang/flashinfer-trtllm
    vllm/linear-deepgemm vllm/linear-cutlass vllm/linear-triton sglang/linear-triton
    sglang/linear-flashinfer-deepgemm sglang/deepgemm-compact
    vllm/flash-attn sglang/fa3 vllm/flashinfer sglang/fa4 sglang/flashinfer vllm/turboquant
    sglang/trtllm-mha vllm/flashmla vllm/flash-attn-mla sglang/flashmla vllm/triton-mla
    sglang/trtllm-mla vllm/flashinfer-mla vllm/cutlass-mla
"""
_PLACES = {name: place for place, name in enumerate(_KNOWN.split())}


@dataclass(frozen=True)
class Style:
    colour: str
    marker: str


YARDSTICK = Style(INK, "x")


def style_of(impl: str) -> Style:
    """Give an implementation's colour and marker.

    The two lists differ in length, so a colour that comes again has another marker.
    """
    if impl.endswith(EMULATION):
        return Style(INK, "+")
    place = _PLACES.get(impl, zlib.crc32(impl.encode(errors="replace")))
    return Style(COLOURS[place % len(COLOURS)], _MARKERS[place % len(_MARKERS)])
