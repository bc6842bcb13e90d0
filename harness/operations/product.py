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
from narrowbench.harness.operations.problem import Probe, Problem

_TILE = 128
# In a shorter row, the error relative to the row's norm varies too much from seed to seed.
_STEADY_COLUMNS = 128


@dataclass(frozen=True, kw_only=True)
class Product:
    inputs: Any
    operands: tuple[Tensor, ...]  # The first is the live one, and holds A.
    draw: Callable[[Generator], Tensor]  # Gives new values for it.
    decode_a: Callable[[Tensor], Tensor] = lambda values: values
    decode_b: Callable[[], Tensor]
    math_dtype: str
    dtype: torch.dtype = torch.bfloat16
    tolerance: Errors | None = None
    weight_bits: int = 0  # Of one element of B, if it is quantised.

    def problem(
        self, originals: tuple[Tensor, Tensor] | None = None, probes: Sequence[Probe] = ()
    ) -> Problem:
        """`originals` are A and B before quantising."""
        a, b = self.decode_a(self.operands[0]), self.decode_b()
        reference, padded = exact_product(a, b), (round_up(side, _TILE) for side in b.shape)
        problem = replace(
            self.judged_by(DenseJudge(reference, self.dtype, self._limits)),
            probes=probes,
            flops=2 * a.numel() * len(b),
            weight_bytes=math.prod(padded) * self.weight_bits // 8,
        )
        if originals is None:
            return problem
        exact = reference if originals[1] is b else exact_product(*originals)
        loss = errors(reference, exact).whole
        return replace(problem, format_error=loss, products=(reference, exact.bfloat16()))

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
        a, b = self.decode_a(values), self.decode_b()
        if len(b) >= _STEADY_COLUMNS:
            return DenseJudge(exact_product(a, b), self.dtype, self._limits)
        typical = (a.double().square() @ b.double().square().T).sqrt()
        return BoundedJudge.around(exact_product(a, b), self._limits.element * typical, self.dtype)


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """Sum in float64, which no library's TF32 setting can affect."""
    wide, step = a.double(), rows_per_chunk(max(a.shape))
    return torch.cat([(wide @ rows.double().T).float() for rows in b.split(step)], dim=1)
