"""Judge a matrix of wide floats by its distance from the reference."""

from dataclasses import dataclass

import torch
from torch import Tensor

from narrowbench.harness.judges import (
    WrongResultError,
    first_place,
    require_contiguous,
    require_form,
    span_text,
)
from narrowbench.harness.judges.accuracy import NO_ERRORS, Errors, errors, worst_place
from narrowbench.harness.records.reasons import Reason

EXACT = NO_ERRORS
# Rounding to BF16 costs at most 2^-8 and typically 0.0017. One row or element varies more.
# FP16 gets twice its 2^-11, since the error of a long sum is no longer small beside that.
ROUNDING = {
    torch.bfloat16: Errors(whole=2**-8, row=2**-7, element=2**-5),
    torch.float16: Errors(whole=2**-10, row=2**-9, element=2**-7),
}


@dataclass(frozen=True)
class DenseJudge:
    reference: Tensor
    dtype: torch.dtype
    tolerance: Errors
    contiguous: bool = False
    heads: int = 0  # If each row is one head of an output's row: how many that row has.

    @property
    def output_sizes(self) -> list[int]:
        return [self.reference.numel() * self.dtype.itemsize]

    def check_form(self, output: Tensor) -> None:
        require_form("the output", output, self.reference.shape, self.dtype, self.reference.device)
        if self.contiguous:
            require_contiguous(output)

    def __call__(self, output: Tensor) -> Errors:
        self.check_form(output)
        found = errors(output, self.reference)
        if excess := found.excess_over(self.tolerance):
            place = worst_place(output, self.reference)
            first = _misfit_text(output, place, self.reference, heads=self.heads)
            raise WrongResultError(excess.adding(first=first), found)
        return found


@dataclass(frozen=True)
class BoundedJudge:
    """Each element must lie between its own bounds. Where they are equal, it must be exact."""

    low: Tensor
    high: Tensor

    @classmethod
    def around(cls, reference: Tensor, slack: Tensor, dtype: torch.dtype) -> "BoundedJudge":
        """Admit the rounding to `dtype` of any value within `slack` of the reference."""
        return cls((reference - slack).to(dtype), (reference + slack).to(dtype))

    @property
    def output_sizes(self) -> list[int]:
        return [self.low.nbytes]

    def check_form(self, output: Tensor) -> None:
        require_form("the output", output, self.low.shape, self.low.dtype, self.low.device)

    def __call__(self, output: Tensor) -> Errors:
        self.check_form(output)
        inside = (self.low <= output) & (output <= self.high)
        if inside.all():
            return NO_ERRORS
        first = _misfit_text(output, first_place(~inside), self.low, self.high)
        count, total = int((~inside).sum()), inside.numel()
        raise WrongResultError(Reason.of("wrong-values", count=count, total=total, first=first))


def _misfit_text(output: Tensor, place: tuple[int, int], *bounds: Tensor, heads: int = 0) -> str:
    expected, (row, column) = span_text(*(bound[place].item() for bound in bounds)), place
    where = f"row {row // heads}, head {row % heads}" if heads else f"row {row}"
    return f"{where}, column {column} is {output[place].item():.6g}, and should be {expected}"
