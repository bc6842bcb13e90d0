"""Products with FP8 block scales: one for each 1 x 128 of A, and each 128 x 128 of B."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Generator, Tensor

from narrowbench.harness.formats.fp8_block import Fp8BlockTensor, quantize_fp8_block
from narrowbench.harness.operations.draws import choices, normal, normal_like, powers
from narrowbench.harness.operations.gemm import matrices, shape_of
from narrowbench.harness.operations.problem import Probe, Problem
from narrowbench.harness.operations.product import Product
from narrowbench.harness.operations.product_probes import OperandRange, ProductProbes
from narrowbench.harness.records.cases import Case

# Servers take an amax to be at least 1e-10 for A, and 1e-4 where they requantise B.
_A, _B = OperandRange((1, 128), -24, 24), OperandRange((128, 128), -12, 24)
_LARGEST_CODE = 0x7E


@dataclass(frozen=True)
class Fp8GemmInputs:
    a: Fp8BlockTensor
    b: Fp8BlockTensor
    pow2_scales: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.a.data.shape[0], self.b.data.shape[0], self.a.data.shape[1]

    def empty_output(self) -> Tensor:
        return torch.empty(self.shape[:2], dtype=torch.bfloat16, device=self.a.data.device)


@dataclass(frozen=True)
class Fp8LinearInputs:
    a: Tensor  # BF16.
    b: Fp8BlockTensor


def fp8_gemm(case: Case, device: torch.device) -> Problem:
    originals, scales = matrices(case, device), str(case["scales"])
    a, b = _quantized(*originals, scales=scales)
    pose = partial(_gemm, pow2_scales=scales == "pow2")
    hard = ProductProbes(shape_of(case), _A, _B, lambda *pair: pose(*_quantized(*pair)))
    uneven = [_uneven_scales(pose, a, b)] if scales == "pow2" else []
    return pose(a, b).problem(originals, [*uneven, *hard.probes()])


def fp8_linear(case: Case, device: torch.device) -> Problem:
    """Build a whole layer, as a server's dispatcher runs it: quantise A, then multiply.

    Libraries choose between float32 and power-of-two scales, and may requantise B. The operands are
    such that either choice loses nothing, so one reference judges them all.
    """
    a, b = map(_lossless, matrices(case, device), (_A.block, _B.block))
    hard = ProductProbes(shape_of(case), _A, _B, lambda *pair: _linear(*_with_largest_codes(*pair)))
    return _linear(a, b).problem(probes=[_uneven_scales(_linear, a, b), *hard.probes()])


def _gemm(a: Fp8BlockTensor, b: Fp8BlockTensor, *, pow2_scales: bool) -> Product:
    return Product(
        inputs=Fp8GemmInputs(a, b, pow2_scales),
        operands=(a.data, a.scales, b.data, b.scales),
        draw=lambda generator: quantize_fp8_block(normal(a.data.shape, generator)).data,
        decode_a=lambda values: replace(a, data=values).dequantize(),
        a_scales=a.scales,
        decode_b=b.dequantize,
        math_dtype="fp8",
        weight_bits=8,
    )


def _linear(a: Fp8BlockTensor, b: Fp8BlockTensor) -> Product:
    wide = a.dequantize().bfloat16()

    def draw(generator: Generator) -> Tensor:
        return _lossless(normal_like(wide, generator), _A.block).dequantize().bfloat16()

    return Product(
        inputs=Fp8LinearInputs(wide, b),
        operands=(wide, b.data, b.scales),
        draw=draw,
        decode_b=b.dequantize,
        math_dtype="fp8",
        weight_bits=8,
    )


def _quantized(a: Tensor, b: Tensor, scales: str = "pow2") -> tuple[Fp8BlockTensor, Fp8BlockTensor]:
    quantize = partial(quantize_fp8_block, scales=scales)
    return quantize(a, block=_A.block), quantize(b, block=_B.block)


def _with_largest_codes(a: Tensor, b: Tensor) -> tuple[Fp8BlockTensor, Fp8BlockTensor]:
    """Put a code of 448 in each block, facing zeros, so that any quantiser finds these scales."""
    width = _A.block[1]
    a[:, 1::width], b[:, 0::width] = 0, 0
    pair = _quantized(a, b)
    for column, operand in enumerate(pair):
        codes = operand.data.view(torch.uint8)[:, column::width]
        holds_values = operand.scales > torch.finfo(torch.float32).tiny
        holds_values = holds_values.repeat_interleave(operand.block[0], dim=0)
        codes.copy_(_LARGEST_CODE * holds_values[: len(codes), : codes.shape[1]])
    return pair


def _lossless(x: Tensor, block: tuple[int, int]) -> Fp8BlockTensor:
    """Quantise so that each block's largest code is 448, and its scale is a power of two."""
    scales = quantize_fp8_block(x, block=block, scales="pow2").scales
    return replace(quantize_fp8_block(x, block=block), scales=scales)


def _uneven_scales(
    pose: Callable[[Fp8BlockTensor, Fp8BlockTensor], Product], *pair: Fp8BlockTensor
) -> Probe:
    """Make a probe whose scales differ from block to block.

    As powers of two, most Gaussian blocks' scales are equal, and a misread one goes unseen.
    """

    def make(generator: Generator) -> Problem:
        a, b = (
            replace(x, scales=x.scales * choices(powers(-1, 1), x.scales.shape, generator))
            for x in pair
        )
        product = pose(a, b)
        return product.judged_by(product.judge_of(product.operands[0]))

    return Probe("uneven-scales", make, each="cell")
