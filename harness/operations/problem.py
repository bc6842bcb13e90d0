"""What an operation builds for one case."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Generator, Tensor

from narrowbench.harness.judges import Judge
from narrowbench.harness.records.caveats import Bound

Writes = Sequence[tuple[Tensor, Tensor]]  # Operands, each with its new values.
# Gives the judge for a kernel that has a caveat with this bound.
Within = Callable[[Bound], Judge]


@dataclass(frozen=True)
class InputChange:
    """Other values for the live operand, and the judge of the answer that they give."""

    values: Tensor
    judge: Judge
    others: Writes = ()  # Further operands that change with it, such as a routing.
    within: Within | None = None


@dataclass(frozen=True)
class Probe:
    """Inputs of the same shape that expose a fault which the timed inputs would hide."""

    name: str
    # An `InputChange` goes into the live operand. For a `Problem`, the kernel is prepared anew.
    make: Callable[[Generator], "InputChange | Problem"]
    # How often it runs: for each implementation, each kernel that one launches, or each cell.
    each: Literal["implementation", "kernel", "cell"] = "implementation"
    # Whether `every-call` takes it too, since the timed inputs' limits would hide a small fault.
    is_repeated: bool = False
    # What its inputs change of the case. A kernel that declares other needs does not get it, and
    # any kernel may refuse it by raising.
    case: Mapping[str, int | str] = field(default_factory=dict)
    instead_of: str | None = None  # It runs only for a kernel that did not take this other probe.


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
    # Where a server changes further operands in every step: new values for them all.
    renew: Callable[[Generator], InputChange] | None = None
    # Other values for those operands, which leave the amount of work as it is.
    reorder: Callable[[Generator], Writes] = lambda generator: ()
    # The activations' scales. An adapter may copy them into its own layout, ahead of the call.
    scales: Tensor | None = None
    rescale: Callable[[], InputChange] | None = None  # Gives other values for them.
    within: Within | None = None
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
    # Whether each cell's probes precede fresh inputs, which would take a near miss for stale data.
    probes_first: bool = False
    notes: tuple[str, ...] = ()  # For every row of this case.

    def change(self, values: Tensor) -> InputChange:
        return InputChange(values, self.judge_of(values))

    def fresh(self, generator: Generator) -> InputChange:
        """Draw new values for every operand that a kernel must read in each call."""
        return self.renew(generator) if self.renew else self.change(self.draw(generator))

    @property
    def input_bytes(self) -> int:
        return sum(operand.nbytes for operand in self.operands) - self.unread_bytes

    @property
    def bytes_moved(self) -> int:
        """Give the least possible memory traffic. Padding is not counted."""
        return self.reads * self.input_bytes + sum(self.judge.output_sizes)
