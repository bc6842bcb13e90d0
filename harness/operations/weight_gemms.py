"""Products in the formats of most dense checkpoints: 8-bit weights, or INT4 ones."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Generator, Tensor

from narrowbench.harness.formats.weights import FORMATS, Weights, from_codes, quantize_weights
from narrowbench.harness.judges.dense import ROUNDING
from narrowbench.harness.operations.draws import Size, choices, normal, normal_like, powers
from narrowbench.harness.operations.gemm import matrices, shape_of
from narrowbench.harness.operations.hard_products import (
    HardProducts,
    Side,
    exactly,
    one_in_each_row,
    wide_side,
)
from narrowbench.harness.operations.problem import Probe, Problem
from narrowbench.harness.operations.product import Product
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import require_multiples

# With no block scales to apply, servers leave a whole FP8 sum to the tensor cores.
FAST_ACCUMULATION = ROUNDING[torch.bfloat16].times(4)
# A kernel that takes BF16 activations rounds each weight to BF16 once it is scaled.
_ROUNDED_WEIGHTS = ROUNDING[torch.bfloat16].times(2)
_LEAST_CODES = "least-codes"


@dataclass(frozen=True)
class W8A8Inputs:
    a: Weights
    b: Weights


@dataclass(frozen=True)
class W8A16Inputs:
    a: Tensor
    b: Weights


@dataclass(frozen=True)
class Int4Inputs:
    a: Tensor
    b: Weights
    group_size: int


def w8a8_gemm(case: Case, device: torch.device) -> Problem:
    name, (m, n, k) = str(case["format"]), shape_of(case)
    is_fp8, originals = name.startswith("fp8"), matrices(case, device)

    def product(*pair: Tensor, pow2: bool = False) -> Product:
        return of_codes(*(quantize_weights(x, name, pow2=pow2) for x in pair))

    def least_codes(generator: Generator) -> Problem:
        a, b = (_with_least_codes(name, (rows, k), generator) for rows in (m, n))
        return exactly(of_codes(a, b))

    def of_codes(a: Weights, b: Weights) -> Product:
        return Product(
            inputs=W8A8Inputs(a, b),
            operands=(*a.tensors, *b.tensors),
            draw=lambda generator: quantize_weights(normal((m, k), generator), name).data,
            decode_a=lambda values: replace(a, data=values).dequantize(),
            a_scales=a.scales,
            decode_b=b.dequantize,
            math_dtype="fp8",  # INT8 has the same rate.
            tolerance=FAST_ACCUMULATION if is_fp8 else None,
            weight_bits=8,
        )

    a, b = (
        Side(FORMATS[name].block_in(rows, k), -24, 24, binades=_binades(name)) for rows in (m, n)
    )
    probes = HardProducts((m, n, k), a, b, partial(product, pow2=True)).probes()
    probes += [] if is_fp8 else [Probe(_LEAST_CODES, least_codes)]
    return product(*originals).problem(originals, probes)


def w8a16_gemm(case: Case, device: torch.device) -> Problem:
    name, (m, n, k) = str(case["format"]), shape_of(case)
    originals = matrices(case, device)

    def product(left: Tensor, right: Tensor, *, pow2: bool = False) -> Product:
        inputs = W8A16Inputs(left.bfloat16(), quantize_weights(right, name, pow2=pow2))
        return _weight_only(inputs, 8)

    def least_codes(generator: Generator) -> Problem:
        a = one_in_each_row((m, k), generator).bfloat16()
        return exactly(_weight_only(W8A16Inputs(a, _with_least_codes(name, (n, k), generator)), 8))

    b = Side(FORMATS[name].block_in(n, k), -24, 12, binades=_binades(name))
    hard = HardProducts((m, n, k), wide_side(torch.bfloat16, k), b, partial(product, pow2=True))
    integers = [] if name.startswith("fp8") else [Probe(_LEAST_CODES, least_codes)]
    return product(*originals).problem(originals, [*hard.probes(), *integers])


def int4_gemm(case: Case, device: torch.device) -> Problem:
    size = int(case["group_size"])
    require_multiples(case, {"k": math.lcm(size, 2)})
    originals = matrices(case, device)

    def product(left: Tensor, right: Tensor, *, pow2: bool = False) -> Product:
        b = quantize_weights(right, "int4", block=(1, size), pow2=pow2)
        return _weight_only(Int4Inputs(left.bfloat16(), b, size), 4)

    def least_codes(generator: Generator) -> Problem:
        m, n, k = shape_of(case)
        a = one_in_each_row((m, k), generator).bfloat16()
        b = _with_least_codes("int4", (n, k), generator, (1, size))
        return exactly(_weight_only(Int4Inputs(a, b, size), 4))

    sides = wide_side(torch.bfloat16, size), Side((1, size), -24, 12, binades=3)
    hard = HardProducts(shape_of(case), *sides, partial(product, pow2=True))
    probes = [*hard.probes(), Probe(_LEAST_CODES, least_codes)]
    return product(*originals).problem(originals, probes)


def _with_least_codes(
    name: str, size: Size, generator: Generator, block: Size | None = None
) -> Weights:
    """Draw integer weights of which half are -128, or -8. Our symmetric quantiser gives none."""
    form = FORMATS[name]
    down, across = block or form.block_in(*size)
    codes = choices([-form.largest - 1] * 3 + [-form.largest, form.largest, 1], size, generator)
    scales = choices(powers(-8, -6), (size[0] // down, size[1] // across), generator)
    return from_codes(name, codes, scales)


def _weight_only(inputs: W8A16Inputs | Int4Inputs, bits: int) -> Product:
    return Product(
        inputs=inputs,
        operands=(inputs.a, *inputs.b.tensors),
        draw=partial(normal_like, inputs.a),
        decode_b=inputs.b.dequantize,
        math_dtype="bf16",
        tolerance=_ROUNDED_WEIGHTS,
        weight_bits=bits,
    )


def _binades(name: str) -> int:
    return 18 if name.startswith("fp8") else 7
