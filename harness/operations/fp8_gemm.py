"""Products with FP8 block scales: one for each 1 x 128 of A, and each 128 x 128 of B."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from narrowbench.harness.base.inputs import draw
from narrowbench.harness.formats.fp8_block import Fp8BlockTensor, quantize_fp8_block
from narrowbench.harness.operations.gemm import gemm_problem, matrices
from narrowbench.harness.operations.problem import Problem
from narrowbench.harness.records.cases import Case

_A_BLOCK, _B_BLOCK = (1, 128), (128, 128)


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
    (a, b), scales = matrices(case, device), str(case["scales"])
    inputs = Fp8GemmInputs(
        quantize_fp8_block(a, block=_A_BLOCK, scales=scales),
        quantize_fp8_block(b, block=_B_BLOCK, scales=scales),
        pow2_scales=scales == "pow2",
    )
    uneven = replace(inputs, a=_spread_scales(inputs.a, "a"), b=_spread_scales(inputs.b, "b"))
    return replace(_gemm(inputs, originals=(a, b)), probe=_gemm(uneven))


def fp8_linear(case: Case, device: torch.device) -> Problem:
    """A whole layer, as a server's dispatcher runs it: quantise A, then multiply.

    Libraries choose between float32 and power-of-two scales, and may requantise B. The operands
    are such that either choice loses nothing, so one reference judges them all.
    """
    a, b = map(_lossless, matrices(case, device), (_A_BLOCK, _B_BLOCK))
    return replace(_linear(a, b), probe=_linear(_spread_scales(a, "a"), _spread_scales(b, "b")))


def _gemm(inputs: Fp8GemmInputs, originals: tuple[Tensor, Tensor] | None = None) -> Problem:
    a, b = inputs.a, inputs.b
    operands, decoded = (a.data, a.scales, b.data, b.scales), (a.dequantize(), b.dequantize())
    return gemm_problem(inputs, operands, decoded, "fp8", originals=originals)


def _linear(a: Fp8BlockTensor, b: Fp8BlockTensor) -> Problem:
    wide = a.dequantize().bfloat16()
    operands = wide, b.data, b.scales
    return gemm_problem(Fp8LinearInputs(wide, b), operands, (wide, b.dequantize()), "fp8")


def _lossless(x: Tensor, block: tuple[int, int]) -> Fp8BlockTensor:
    """Each block's largest code is 448, and its scale is a power of two."""
    scales = quantize_fp8_block(x, block=block, scales="pow2").scales
    return replace(quantize_fp8_block(x, block=block), scales=scales)


def _spread_scales(operand: Fp8BlockTensor, stream: str) -> Fp8BlockTensor:
    """Gaussian blocks have nearly equal scales, so reading the wrong one could go unseen."""
    factors = operand.scales.new_tensor([0.5, 1.0, 2.0])
    rows, columns = operand.scales.shape
    return replace(operand, scales=operand.scales * draw(factors, rows, columns, f"probe/{stream}"))
