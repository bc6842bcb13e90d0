"""Judge a matrix of wide floats by its distance from the reference."""

from dataclasses import dataclass

import torch
from torch import Tensor

from narrowbench.harness.judges import WrongResultError, require_contiguous, require_form
from narrowbench.harness.judges.accuracy import Errors, errors

EXACT = Errors(whole=0.0, row=0.0, element=0.0)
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
            raise WrongResultError(excess, found)
        return found
