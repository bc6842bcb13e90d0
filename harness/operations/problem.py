"""What an operation builds for one case."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from narrowbench.harness.judges import Judge


@dataclass(frozen=True)
class Change:
    """Other values for the live operand, and the judge of the answer that they give."""

    values: Tensor
    judge: Judge


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Inputs and the judge of the answer, shared by every implementation."""

    inputs: Any
    operands: tuple[Tensor, ...]  # Every tensor in `inputs`. Their bits make the digest.
    judge: Judge
    # Adapters pass this operand on without copying it, so that the check can change it in place.
    live_operand: Tensor
    change: Callable[[], Change]

    flops: int = 0
    reads: int = 1  # How often the work needs each operand to be read.
    math_dtype: str | None = None
    format_error: float | None = 0.0
    # Of a GEMM: the exact product of the decoded operands, and the BF16 product of the originals.
    products: tuple[Tensor, Tensor] | None = None
    # The same shape with inputs that expose faults which the timed inputs would hide.
    probe: "Problem | None" = None

    @property
    def bytes_moved(self) -> int:
        """The least possible traffic. Padding is not counted."""
        read = sum(operand.nbytes for operand in self.operands)
        return self.reads * read + sum(self.judge.output_sizes)
