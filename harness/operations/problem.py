"""What an operation builds for one case."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.accuracy import Errors
from harness.records.cells import Case


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Inputs and the right answer, shared by every implementation."""

    inputs: Any
    operands: tuple[Tensor, ...]  # Every tensor in `inputs`. Their bits make the digest.
    reference: Tensor
    output_dtype: torch.dtype
    tolerance: Errors
    # Adapters pass this operand on without copying it. Negating it negates the result.
    live_operand: Tensor

    flops: int
    math_dtype: str | None = None
    format_error: float = 0.0
    unquantized_result: Tensor | None = None
    # The same shape with inputs that expose faults which the timed inputs would hide.
    probe: "Problem | None" = None

    @property
    def output_bytes(self) -> int:
        return self.reference.numel() * self.output_dtype.itemsize

    @property
    def bytes_moved(self) -> int:
        """The least possible traffic: each input read once and the output written once."""
        return footprint(*self.operands) + self.output_bytes


@dataclass(frozen=True)
class Operation:
    # Raise the revision when the inputs, the reference or the counts change.
    revision: int
    build: Callable[[Case, torch.device], Problem]


def footprint(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)
