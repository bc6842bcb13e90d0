"""Products whose right answer is exact, so that no tolerance hides a fault.

Each pair of matrices survives its format without loss. Except in `deep-cancellation`, every
running sum fits 13 bits: Hopper's FP8 tensor cores keep 14, and FP16 and BF16 keep 11 and 8.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Generator, Tensor

from narrowbench.harness.judges import Judge, Remarking
from narrowbench.harness.judges.dense import BoundedJudge
from narrowbench.harness.operations.draws import Size, by_block, choices, powers
from narrowbench.harness.operations.problem import Probe, Problem
from narrowbench.harness.operations.product import Product, plain_product
from narrowbench.harness.records.caveats import Bound

# Of the sum of the terms' magnitudes: what float32 may lose, and what 14 bits may.
FLOAT32_LOSS, _FAST_LOSS = 2.0**-20, 2.0**-9
_FAST = "fast accumulation: its running sums keep fewer bits than float32"
_SIGNS = (-1.0, 0.0, 1.0)
# The columns of a 128-wide block that hold the large terms. They are whole blocks of 16.
_LARGE = slice(16, 80)
_STEP = 128

Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class OperandRange:
    """What one operand's format holds without loss."""

    block: tuple[int, int]  # The values that share a scale.
    lowest: int  # A block of 0 and ±1 may be multiplied by `unit` times 2 to any power from this
    highest: int  # to this.
    unit: float = 1.0
    binades: int = 18  # From a block's least code to its largest.
    has_subnormal_scales: bool = False


def wide_side(dtype: torch.dtype, width: int) -> OperandRange:
    """Give the range of an operand with no scales. `width` is that of the other one's blocks."""
    return (
        OperandRange((1, width), -24, 24)
        if dtype == torch.bfloat16
        else OperandRange((1, width), -9, 9, 1, 4)
    )


@dataclass(frozen=True)
class ProductProbes:
    shape: tuple[int, int, int]
    a: OperandRange
    b: OperandRange
    encode: Callable[[Tensor, Tensor], Product]
    dtype: torch.dtype = torch.bfloat16

    def probes(self) -> list[Probe]:
        subnormal = [Probe("subnormal-scales", self._exact(self._subnormal_scales))]
        return [
            Probe("zero-blocks", self._exact(self._zero_blocks)),
            Probe("wide-scales", self._exact(self._wide_scales)),
            *(subnormal if self.b.has_subnormal_scales else []),
            Probe("long-sums", self._exact(self._long_sums)),
            Probe("every-code-of-a", self._exact(self._every_code_of_a)),
            Probe("every-code-of-b", self._exact(self._every_code_of_b)),
            Probe("cancelling-sums", self._exact(self._cancelling_sums), each="kernel"),
            Probe("mixed-blocks", self._exact(self._mixed_blocks), each="kernel"),
            Probe("deep-cancellation", self._deep_cancellation),
        ]

    def _exact(self, pair: Callable[[Generator], Pair]) -> Callable[[Generator], Problem]:
        def make(generator: Generator) -> Problem:
            return exactly(self._encoded(pair(generator)), self.b.unit)

        return make

    def _encoded(self, pair: Pair) -> Product:
        return self.encode(pair[0].mul_(self.a.unit), pair[1].mul_(self.b.unit))

    @property
    def _sides(self) -> list[tuple[OperandRange, Size]]:
        m, n, k = self.shape
        return [(self.a, (m, k)), (self.b, (n, k))]

    def _blocks(self, factors: list[float], generator: Generator) -> Pair:
        a, b = (
            choices(_SIGNS, size, generator).mul_(by_block(factors, size, side.block, generator))
            for side, size in self._sides
        )
        return a, b

    def _zero_blocks(self, generator: Generator) -> Pair:
        a, b = self._blocks([0.0, 1.0, 2.0], generator)
        a[1:2] = 0
        return a, b

    def _wide_scales(self, generator: Generator) -> Pair:
        return self._widened(self._blocks([1.0], generator), generator)

    def _mixed_blocks(self, generator: Generator) -> Pair:
        return self._widened(self._blocks([0.0, 1.0, 1.0, 2.0], generator), generator)

    def _widened(self, pair: Pair, generator: Generator) -> Pair:
        """Scale the pair's rows and columns by powers of two, across their formats' ranges.

        A row's factor scales whole sums. A column's is undone by the other operand.
        """
        reach = min(side.highest - side.lowest for side in (self.a, self.b)) // 4
        if self.b.block[1] >= self.shape[2] and self.dtype != torch.float16:
            reach = 0  # One factor for all columns would leave the range's ends to chance.
        across = by_block(
            powers(-reach, reach), (1, self.shape[2]), (1, self.b.block[1]), generator
        )
        for x, (side, size), factors in zip(pair, self._sides, (across, 1 / across), strict=True):
            highest = 0 if self.dtype == torch.float16 else side.highest - reach - 1
            rows = powers(side.lowest + reach, highest)
            if not reach and side.block[0] >= size[0]:
                rows = rows[-1:]  # So would one factor for all rows.
            x.mul_(by_block(rows, (size[0], 1), (side.block[0], 1), generator)).mul_(factors)
        return pair

    def _subnormal_scales(self, generator: Generator) -> Pair:
        a, b = self._blocks([1.0], generator)
        small = powers(self.b.lowest - 3, self.b.lowest - 1)
        across = by_block(
            [*small, *(1 / (2 * factor) for factor in small)],
            (1, self.shape[2]),
            (1, self.b.block[1]),
            generator,
        )
        return a / (2 * across), b * across

    def _long_sums(self, generator: Generator) -> Pair:
        """Draw a pair whose terms are all positive, so that the sum soon dwarfs each one."""
        (m, n, k), mostly_ones = self.shape, [1.0, 1.0, 1.0, 0.0]
        sparser = mostly_ones + [0.0] * (k >> 12)  # So that a long K stays within 13 bits.
        return choices(mostly_ones, (m, k), generator), choices(sparser, (n, k), generator)

    def _every_code(self, side: OperandRange, size: Size, generator: Generator) -> Tensor:
        fractions = [sign * (1 + step / 128) for sign in (1, -1) for step in range(128)]
        values = choices(fractions, size, generator)
        values *= choices(powers(1 - side.binades, 0), size, generator)
        values[:, :: side.block[1]] = values[:, :: side.block[1]].sign()
        return values * by_block(powers(-2, 4), size, side.block, generator)

    def _every_code_of_a(self, generator: Generator) -> Pair:
        a, (_, b_size) = self._sides
        return self._every_code(*a, generator), one_in_each_row(b_size, generator)

    def _every_code_of_b(self, generator: Generator) -> Pair:
        (_, a_size), b = self._sides
        return one_in_each_row(a_size, generator), self._every_code(*b, generator)

    def _cancelling_sums(self, generator: Generator) -> Pair:
        """Draw a pair whose sum climbs to 2^12 small terms, past FP16's range, and comes back."""
        a, b = self._cancelling(8.0, 8.0, generator)
        return a * 4, b * 8

    def _cancelling(self, a_large: float, b_large: float, generator: Generator) -> Pair:
        a, b = (choices(_SIGNS, size, generator) for _, size in self._sides)
        last = (self.shape[2] // _STEP - 1) * _STEP
        for start, sign in ((0, 1), (last, -1)) if last > 0 else ():
            a[:, start:][:, _LARGE], b[:, start:][:, _LARGE] = a_large, sign * b_large
        return a, b

    def _deep_cancellation(self, generator: Generator) -> Problem:
        """Build a product in which only float32 keeps the small terms beside 2^17 of them."""
        a, b = self._cancelling(32.0, 64.0, generator)
        # Within a block, even a kernel that promotes its sums has only the tensor core's bits.
        for block in a.split(_STEP, dim=1):
            block.mul_(block.abs() == block.abs().max())
        product = self._encoded((a, b))
        judges = (_judge(product, loss) for loss in (_FAST_LOSS, FLOAT32_LOSS))
        return product.judged_by(Remarking(next(judges), next(judges), _FAST))


def one_in_each_row(size: Size, generator: Generator) -> Tensor:
    """Make each output a single term, so that no error can hide behind a larger one."""
    columns = torch.randint(size[1], (size[0], 1), generator=generator, device=generator.device)
    return torch.zeros(*size, device=generator.device).scatter_(1, columns, 1.0)


def exactly(product: Product, unit: float = 1.0) -> Problem:
    """Give a product whose answer must be exact. `unit` is a block's amax under a scale of 1."""
    problem = product.judged_by(_judge(product, FLOAT32_LOSS))
    return replace(problem, within=partial(_judge_within, product, unit))


def _judge_within(product: Product, unit: float, bound: Bound) -> Judge:
    # The probe of subnormal scales has only 0 and ±1 in a block, so each value shows its scale.
    b = product.decode_b()
    b = b.where(b.abs() >= unit * bound.least_scale, 0)
    loss = FLOAT32_LOSS + bound.of_terms
    return _judge(replace(product, decode_b=lambda: b), loss, bound.absolute)


def _judge(product: Product, loss: float, absolute: float = 0.0) -> Judge:
    a, b = product.decode_a(product.operands[0]), product.decode_b()
    # A bound needs few digits.
    narrow = torch.bfloat16 if a.is_cuda else torch.float32
    magnitudes = product.multiply(a.to(narrow).abs(), b.to(narrow).abs(), plain_product)
    return BoundedJudge.around(product.multiply(a, b), magnitudes * loss + absolute, product.dtype)
