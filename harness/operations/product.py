"""A product in any format: A is (M, K), B is (N, K), and the result is A times B transposed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor

from narrowbench.harness.base.inputs import rows_per_chunk
from narrowbench.harness.formats.layouts import round_up
from narrowbench.harness.judges import Judge
from narrowbench.harness.judges.accuracy import Errors, errors
from narrowbench.harness.judges.dense import ROUNDING, BoundedJudge, DenseJudge
from narrowbench.harness.operations.problem import InputChange, Probe, Problem

_TILE = 128
# In a shorter row, the error relative to the row's norm varies too much from seed to seed.
_STEADY_COLUMNS = 128
_Multiply = Callable[[Tensor, Tensor], Tensor]


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """Sum in float64, which no library's TF32 setting can affect."""
    wide, step = a.double(), rows_per_chunk(max(a.shape))
    return torch.cat([(wide @ rows.double().T).float() for rows in b.split(step)], dim=1)


@dataclass(frozen=True, kw_only=True)
class Product:
    inputs: Any
    operands: tuple[Tensor, ...]  # The first is the live one, and holds A.
    draw: Callable[[Generator], Tensor]  # Gives new values for it.
    decode_a: Callable[[Tensor], Tensor] = lambda values: values
    decode_b: Callable[[], Tensor]
    a_scales: Tensor | None = None
    math_dtype: str
    dtype: torch.dtype = torch.bfloat16
    tolerance: Errors | None = None
    weight_bits: int = 0  # Of one element of B, if it is quantised.
    # Of a grouped product: the rows of A in each group. B is then the groups' matrices, stacked.
    groups: Sequence[int] | None = None

    def multiply(self, a: Tensor, b: Tensor, product: _Multiply = exact_product) -> Tensor:
        if self.groups is None:
            return product(a, b)
        pairs = zip(a.split(list(self.groups)), b.chunk(len(self.groups)), strict=True)
        return torch.cat([product(*pair) for pair in pairs if len(pair[0])])

    def problem(
        self, originals: tuple[Tensor, Tensor] | None = None, probes: Sequence[Probe] = ()
    ) -> Problem:
        """Build this product's problem. `originals` are A and B before quantising."""
        a, b = self.decode_a(self.operands[0]), self.decode_b()
        reference, padded = self.multiply(a, b), (round_up(side, _TILE) for side in b.shape)
        problem = replace(
            self.judged_by(DenseJudge(reference, self.dtype, self._limits)),
            probes=probes,
            scales=self.a_scales,
            rescale=None if self.a_scales is None else self._with_halved_scales,
            flops=2 * a.numel() * reference.shape[1],
            weight_bytes=math.prod(padded) * self.weight_bits // 8,
        )
        if originals is None:
            return problem
        exact = reference if originals[1] is b else self.multiply(*originals)
        loss = errors(reference, exact).whole
        return replace(problem, format_error=loss, products=(reference, exact.bfloat16()))

    def _with_halved_scales(self) -> InputChange:
        assert self.a_scales is not None
        values, halves = self.operands[0], (self.a_scales.float() / 2).to(self.a_scales.dtype)
        judge = self._judge_of_decoded(self.decode_a(values) / 2)
        return InputChange(values.clone(), judge, [(self.a_scales, halves)])

    def judged_by(self, judge: Judge) -> Problem:
        return Problem(
            inputs=self.inputs,
            operands=self.operands,
            judge=judge,
            live_operand=self.operands[0],
            draw=self.draw,
            judge_of=self.judge_of,
            math_dtype=self.math_dtype,
            format_error=None,
        )

    @property
    def _limits(self) -> Errors:
        return self.tolerance or ROUNDING[self.dtype]

    def judge_of(self, values: Tensor) -> Judge:
        return self._judge_of_decoded(self.decode_a(values))

    def _judge_of_decoded(self, a: Tensor) -> Judge:
        b = self.decode_b()
        reference = self.multiply(a, b)
        if reference.shape[1] >= _STEADY_COLUMNS:
            return DenseJudge(reference, self.dtype, self._limits)
        typical = self.multiply(a.double().square(), b.double().square(), plain_product).sqrt()
        return BoundedJudge.around(reference, self._limits.element * typical, self.dtype)


def plain_product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b.T
