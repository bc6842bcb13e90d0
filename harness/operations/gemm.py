"""Products with no scales: the yardstick and the ceilings."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from narrowbench.harness.judges.dense import ROUNDING
from narrowbench.harness.operations.draws import normal, normal_like
from narrowbench.harness.operations.operands import activations, weight
from narrowbench.harness.operations.problem import Problem
from narrowbench.harness.operations.product import Product
from narrowbench.harness.operations.product_probes import ProductProbes, wide_side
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


def shape_of(case: Case) -> tuple[int, int, int]:
    return int(case["m"]), int(case["n"]), int(case["k"])


def bf16_gemm(case: Case, device: torch.device) -> Problem:
    originals, side = matrices(case, device), wide_side(torch.bfloat16, 128)
    hard = ProductProbes(shape_of(case), side, side, lambda a, b: _bf16(a.bfloat16(), b.bfloat16()))
    return _bf16(*originals).problem(originals, hard.probes())


def _bf16(a: Tensor, b: Tensor) -> Product:
    return Product(
        inputs=Matrices(a, b),
        operands=(a, b),
        draw=partial(normal_like, a),
        decode_b=lambda: b,
        math_dtype="bf16",
    )


def fp8_unscaled_gemm(case: Case, device: torch.device) -> Problem:
    a, b = (x.to(torch.float8_e4m3fn) for x in matrices(case, device))
    product = replace(
        _bf16(a, b),
        draw=lambda generator: normal(a.shape, generator).to(a.dtype),
        math_dtype="fp8",
        tolerance=_FAST_ACCUMULATION,
    )
    return replace(product.problem(), format_error=0.0)
