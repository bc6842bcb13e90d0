"""Matrix products: A is (M, K), B is (N, K), and the result is A times B transposed."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from harness.accuracy import Errors, errors
from harness.formats.fp8_block import Fp8BlockTensor, quantize_fp8_block
from harness.inputs import draw, gaussian, rows_per_chunk
from harness.operations.problem import Problem
from harness.records.cells import Case

# Rounding to BF16 costs at most 2^-8 and typically 0.0017. One row or element varies more.
BF16_OUTPUT = Errors(whole=2**-8, row=2**-7, element=2**-5)
# Hopper's FP8 tensor cores keep about 14 bits of a running sum, and fast accumulation never
# promotes it. Only the ceiling works that way.
FAST_ACCUMULATION = Errors(whole=2**-5, row=2**-4, element=2**-2)


@dataclass(frozen=True)
class Matrices:
    a: Tensor
    b: Tensor


@dataclass(frozen=True)
class Fp8GemmInputs:
    a: Fp8BlockTensor  # Blocks of 1 x 128.
    b: Fp8BlockTensor  # Blocks of 128 x 128.
    pow2_scales: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.a.data.shape[0], self.b.data.shape[0], self.a.data.shape[1]

    def empty_output(self) -> Tensor:
        return torch.empty(self.shape[:2], dtype=torch.bfloat16, device=self.a.data.device)


def fp8_gemm(case: Case, device: torch.device) -> Problem:
    a, b = _gaussian_operands(case, device)
    scales = str(case["scales"])
    inputs = Fp8GemmInputs(
        quantize_fp8_block(a, block=(1, 128), scales=scales),
        quantize_fp8_block(b, block=(128, 128), scales=scales),
        pow2_scales=scales == "pow2",
    )
    problem, exact = _block_scaled(inputs), _exact_product(a, b)
    uneven = replace(inputs, a=_spread_scales(inputs.a, "a"), b=_spread_scales(inputs.b, "b"))
    return replace(
        problem,
        format_error=errors(problem.reference, exact).whole,
        unquantized_result=exact.bfloat16(),
        probe=_block_scaled(uneven),
    )


def bf16_gemm(case: Case, device: torch.device) -> Problem:
    problem = _unscaled(*_gaussian_operands(case, device), "bf16", BF16_OUTPUT)
    return replace(problem, unquantized_result=problem.reference.bfloat16())


def fp8_unscaled_gemm(case: Case, device: torch.device) -> Problem:
    a, b = (x.to(torch.float8_e4m3fn) for x in _gaussian_operands(case, device))
    return _unscaled(a, b, "fp8", FAST_ACCUMULATION)


def _gaussian_operands(case: Case, device: torch.device) -> tuple[Tensor, Tensor]:
    m, n, k = (int(case[name]) for name in "mnk")
    return gaussian(m, k, "a", device), gaussian(n, k, "b", device)


def _spread_scales(operand: Fp8BlockTensor, stream: str) -> Fp8BlockTensor:
    """Gaussian blocks have nearly equal scales, so reading the wrong one could go unseen."""
    factors = operand.scales.new_tensor([0.5, 1.0, 2.0])
    rows, columns = operand.scales.shape
    return replace(operand, scales=operand.scales * draw(factors, rows, columns, f"probe/{stream}"))


def _exact_product(a: Tensor, b: Tensor) -> Tensor:
    """Sum in float64, which no library's TF32 setting can affect."""
    wide, step = a.double(), rows_per_chunk(max(a.shape))
    return torch.cat([(wide @ rows.double().T).float() for rows in b.split(step)], dim=1)


def _block_scaled(inputs: Fp8GemmInputs) -> Problem:
    a, b = inputs.a, inputs.b
    return Problem(
        inputs=inputs,
        operands=(a.data, a.scales, b.data, b.scales),
        reference=_exact_product(a.dequantize(), b.dequantize()),
        output_dtype=torch.bfloat16,
        tolerance=BF16_OUTPUT,
        live_operand=a.data,
        flops=_flops(a.data, b.data),
        math_dtype="fp8",
    )


def _unscaled(a: Tensor, b: Tensor, math_dtype: str, tolerance: Errors) -> Problem:
    return Problem(
        inputs=Matrices(a, b),
        operands=(a, b),
        reference=_exact_product(a, b),
        output_dtype=torch.bfloat16,
        tolerance=tolerance,
        live_operand=a,
        flops=_flops(a, b),
        math_dtype=math_dtype,
    )


def _flops(a: Tensor, b: Tensor) -> int:
    return 2 * a.numel() * b.shape[0]
