"""What an operation builds for one case."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Generator, Tensor

from narrowbench.harness.judges import Judge


@dataclass(frozen=True)
class Change:
    """Other values for the live operand, and the judge of the answer that they give."""

    values: Tensor
    judge: Judge


@dataclass(frozen=True)
class Probe:
    """Inputs of the same shape that expose a fault which the timed inputs would hide."""

    name: str
    # A `Change` is written into the live operand. For a `Problem`, the kernel is prepared anew.
    make: Callable[[Generator], "Change | Problem"]
    # How often it runs: for each implementation, each kernel that one launches, or each cell.
    each: Literal["implementation", "kernel", "cell"] = "implementation"
    # Whether `every-call` takes it too, since the timed inputs' limits would hide a small fault.
    is_repeated: bool = False


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Inputs and the judge of the answer, shared by every implementation."""

    inputs: Any
    operands: tuple[Tensor, ...]  # Every tensor in `inputs`. Their bits make the digest.
    judge: Judge
    # Adapters pass this operand on without copying it, so that the check can change it in place.
    live_operand: Tensor
    draw: Callable[[Generator], Tensor]  # Gives new values for it.
    judge_of: Callable[[Tensor], Judge]  # Judges the answer, when it holds the given values.
    probes: Sequence[Probe] = ()
    is_random: bool = False  # Whether the right answer differs from call to call.

    flops: int = 0
    reads: int = 1  # How often the work needs each operand to be read.
    unread_bytes: int = 0  # Of the operands: padding, and experts that no token reaches.
    math_dtype: str | None = None
    format_error: float | None = 0.0
    # Of a GEMM: the exact product of the decoded operands, and the BF16 product of the originals.
    products: tuple[Tensor, Tensor] | None = None
    # Of quantised weights, padded to whole tiles. A kernel may keep a repacked copy of that size.
    weight_bytes: int = 0

    def change(self, values: Tensor) -> Change:
        return Change(values, self.judge_of(values))

    @property
    def input_bytes(self) -> int:
        return sum(operand.nbytes for operand in self.operands) - self.unread_bytes

    @property
    def bytes_moved(self) -> int:
        """The least possible traffic. Padding is not counted."""
        return self.reads * self.input_bytes + sum(self.judge.output_sizes)
