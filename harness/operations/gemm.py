"""Matrix products: A is (M, K), B is (N, K), and the result is A times B transposed."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.base.inputs import rows_per_chunk
from narrowbench.harness.judges.accuracy import Errors, errors
from narrowbench.harness.judges.dense import ROUNDING, DenseJudge
from narrowbench.harness.operations.negation import negated
from narrowbench.harness.operations.operands import activations, weight
from narrowbench.harness.operations.problem import Change, Problem
from narrowbench.harness.records.cases import Case

# Hopper's FP8 tensor cores keep about 14 bits of a running sum, and fast accumulation never
# promotes it. Only the ceiling works that way.
_FAST_ACCUMULATION = ROUNDING[torch.bfloat16].times(8)


@dataclass(frozen=True)
class Matrices:
    a: Tensor
    b: Tensor


def matrices(case: Case, device: torch.device) -> tuple[Tensor, Tensor]:
    return activations(case, device), weight(case, device)


def bf16_gemm(case: Case, device: torch.device) -> Problem:
    a, b = matrices(case, device)
    return gemm_problem(Matrices(a, b), (a, b), (a, b), "bf16", originals=(a, b))


def fp8_unscaled_gemm(case: Case, device: torch.device) -> Problem:
    a, b = (x.to(torch.float8_e4m3fn) for x in matrices(case, device))
    problem = gemm_problem(Matrices(a, b), (a, b), (a, b), "fp8", tolerance=_FAST_ACCUMULATION)
    return replace(problem, format_error=0.0)


def gemm_problem(
    inputs: Any,
    operands: tuple[Tensor, ...],
    decoded: tuple[Tensor, Tensor],
    math_dtype: str,
    *,
    originals: tuple[Tensor, Tensor] | None = None,
    dtype: torch.dtype = torch.bfloat16,
    tolerance: Errors | None = None,
) -> Problem:
    """The first operand is the live one. `originals` are A and B before quantising."""
    reference = _exact_product(*decoded)
    judge = DenseJudge(reference, dtype, tolerance or ROUNDING[dtype])
    problem = Problem(
        inputs=inputs,
        operands=operands,
        judge=judge,
        live_operand=operands[0],
        change=lambda: Change(negated(operands[0]), replace(judge, reference=-reference)),
        flops=2 * decoded[0].numel() * len(decoded[1]),
        math_dtype=math_dtype,
        format_error=None,
    )
    if originals is None:
        return problem
    exact = reference if originals[1] is decoded[1] else _exact_product(*originals)
    return replace(
        problem, format_error=errors(reference, exact).whole, products=(reference, exact.bfloat16())
    )


def _exact_product(a: Tensor, b: Tensor) -> Tensor:
    """Sum in float64, which no library's TF32 setting can affect."""
    wide, step = a.double(), rows_per_chunk(max(a.shape))
    return torch.cat([(wide @ rows.double().T).float() for rows in b.split(step)], dim=1)
