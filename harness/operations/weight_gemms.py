"""Products in the formats of most dense checkpoints: 8-bit weights, or INT4 ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Generator, Tensor

from narrowbench.harness.formats.weights import (
    FORMATS,
    INT4_TOP,
    WeightFormat,
    Weights,
    from_codes,
    quantize_weights,
)
from narrowbench.harness.judges.dense import ROUNDING
from narrowbench.harness.operations.draws import (
    Size,
    by_block,
    choices,
    normal,
    normal_like,
    powers,
)
from narrowbench.harness.operations.gemm import matrices, shape_of
from narrowbench.harness.operations.operands import weight_format
from narrowbench.harness.operations.problem import Probe, Problem
from narrowbench.harness.operations.product import Product
from narrowbench.harness.operations.product_probes import (
    OperandRange,
    ProductProbes,
    exactly,
    one_in_each_row,
    wide_side,
)
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import require_multiples

# With no block scales to apply, servers leave a whole FP8 sum to the tensor cores.
FAST_ACCUMULATION = ROUNDING[torch.bfloat16].times(4)
# A kernel that takes 16-bit activations rounds each weight to their type once it is scaled. It may
# round a zero point's offset apart, and that is about three times a typical weight.
_ROUNDED_WEIGHTS, _ROUNDED_OFFSETS = 2, 4
_LEAST_CODES = "least-codes"
_DrawWeights = Callable[[WeightFormat, Size, Generator], Weights]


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

    @property
    def group_size(self) -> int:
        return self.b.form.block[1]


def w8a8_gemm(case: Case, device: torch.device) -> Problem:
    name, (m, n, k) = str(case["format"]), shape_of(case)
    form, is_fp8, originals = FORMATS[name], name.startswith("fp8"), matrices(case, device)

    def product(*pair: Tensor, pow2: bool = False) -> Product:
        return of_codes(*(quantize_weights(x, form, pow2=pow2) for x in pair))

    def least_codes(generator: Generator) -> Problem:
        a, b = (_with_least_codes(form, (rows, k), generator) for rows in (m, n))
        return exactly(of_codes(a, b))

    def of_codes(a: Weights, b: Weights) -> Product:
        return Product(
            inputs=W8A8Inputs(a, b),
            operands=(*a.tensors, *b.tensors),
            draw=lambda generator: quantize_weights(normal((m, k), generator), form).data,
            decode_a=lambda values: replace(a, data=values).dequantize(),
            a_scales=a.scales,
            decode_b=b.dequantize,
            math_dtype="fp8",  # INT8 has the same rate.
            tolerance=FAST_ACCUMULATION if is_fp8 else None,
            weight_bits=8,
        )

    a, b = (
        OperandRange(form.block_in(rows, k), -24, 24, binades=_binades(name)) for rows in (m, n)
    )
    probes = ProductProbes((m, n, k), a, b, partial(product, pow2=True)).probes()
    probes += [] if is_fp8 else [Probe(_LEAST_CODES, least_codes)]
    return product(*originals).problem(originals, probes)


def w8a16_gemm(case: Case, device: torch.device) -> Problem:
    name, (m, n, k) = str(case["format"]), shape_of(case)
    form, originals = FORMATS[name], matrices(case, device)

    def product(left: Tensor, right: Tensor, *, pow2: bool = False) -> Product:
        inputs = W8A16Inputs(left.bfloat16(), quantize_weights(right, form, pow2=pow2))
        return _weight_only(inputs, 8)

    def least_codes(generator: Generator) -> Problem:
        a = one_in_each_row((m, k), generator).bfloat16()
        return exactly(_weight_only(W8A16Inputs(a, _with_least_codes(form, (n, k), generator)), 8))

    b = OperandRange(form.block_in(n, k), -24, 12, binades=_binades(name))
    hard = ProductProbes((m, n, k), wide_side(torch.bfloat16, k), b, partial(product, pow2=True))
    integers = [] if name.startswith("fp8") else [Probe(_LEAST_CODES, least_codes)]
    return product(*originals).problem(originals, [*hard.probes(), *integers])


def int4_gemm(case: Case, device: torch.device) -> Problem:
    form, (m, n, k) = weight_format("int4", case), shape_of(case)
    size, dtype = form.block[1], form.scale_dtype
    require_multiples(case, {"k": math.lcm(size, 2)})
    originals = matrices(case, device)

    def product(left: Tensor, right: Tensor, *, pow2: bool = False) -> Product:
        return _weight_only(Int4Inputs(left.to(dtype), quantize_weights(right, form, pow2=pow2)), 4)

    def one_term_each(draw: _DrawWeights, generator: Generator) -> Problem:
        a = one_in_each_row((m, k), generator).to(dtype)
        return exactly(_weight_only(Int4Inputs(a, draw(form, (n, k), generator)), 4))

    lowest, highest = (-24, 12) if dtype == torch.bfloat16 else (-9, 9)
    sides = wide_side(dtype, size), OperandRange((1, size), lowest, highest, binades=3)
    probes = ProductProbes((m, n, k), *sides, partial(product, pow2=True), dtype).probes()
    probes.append(Probe(_LEAST_CODES, partial(one_term_each, _with_least_codes)))
    if form.has_zero_points:
        probes.append(Probe("every-zero-point", partial(one_term_each, _with_every_zero_point)))
    return product(*originals).problem(originals, probes)


def _with_least_codes(form: WeightFormat, size: Size, generator: Generator) -> Weights:
    """Draw integer weights of which half are -128, or -8. Our symmetric quantiser gives none."""
    codes = choices([-form.largest - 1] * 3 + [-form.largest, form.largest, 1], size, generator)
    return _with_drawn_scales(form, codes, generator)


def _with_every_zero_point(form: WeightFormat, size: Size, generator: Generator) -> Weights:
    """Draw weights whose zero points go from 0 to 15. Gaussian ones stay near the middle."""
    nibbles = range(INT4_TOP + 1)
    codes = choices(nibbles, size, generator) - by_block(nibbles, size, form.block, generator)
    return _with_drawn_scales(form, codes, generator)


def _with_drawn_scales(form: WeightFormat, codes: Tensor, generator: Generator) -> Weights:
    (rows, columns), (down, across) = codes.shape, form.block_in(*codes.shape)
    scales = choices(powers(-8, -6), (rows // down, columns // across), generator)
    return from_codes(form, codes, scales, generator)


def _weight_only(inputs: W8A16Inputs | Int4Inputs, bits: int) -> Product:
    roundings = _ROUNDED_WEIGHTS if inputs.b.zeros is None else _ROUNDED_OFFSETS
    return Product(
        inputs=inputs,
        operands=(inputs.a, *inputs.b.tensors),
        draw=partial(normal_like, inputs.a),
        decode_b=inputs.b.dequantize,
        math_dtype="bf16",  # FP16 has the same rate.
        dtype=inputs.a.dtype,
        tolerance=ROUNDING[inputs.a.dtype].times(roundings),
        weight_bits=bits,
    )


def _binades(name: str) -> int:
    return 18 if name.startswith("fp8") else 7
