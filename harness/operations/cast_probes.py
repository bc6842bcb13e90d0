"""Values that a cast never meets in a Gaussian matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Generator, Tensor

from narrowbench.harness.judges import Judge, Remarking, Several
from narrowbench.harness.judges.casts import CastJudge
from narrowbench.harness.judges.schemes import FLOAT32_SLACK
from narrowbench.harness.operations.draws import Size, by_block, choices, normal, powers
from narrowbench.harness.operations.problem import InputChange, Probe
from narrowbench.harness.records.caveats import Bound

# A GPU may flush values that are subnormal in float32, as scales or products of these are.
_NEGLIGIBLE = 2.0**-100
_FLUSHES = "does not cast blocks under 2^-100 exactly, as flushing subnormals allows"
_RAISES = "raises block scales to 2^-6, the least normal one, as the format allows"
_WIDEST = 3.99  # In standard deviations, so that the largest gain stays finite.


@dataclass(frozen=True)
class Gains:
    tiny: list[float]
    huge: list[float]
    whole: float  # For a matrix that is tiny throughout.


_GAINS = {
    torch.bfloat16: Gains(powers(-60, -4), powers(6, 100), 2.0**-40),
    torch.float16: Gains(powers(-24, -4), powers(6, 14), 2.0**-16),
}


def probe_values(
    x: Tensor, block: Size, judge_of: Callable[[Tensor], Judge], narrower: Gains | None = None
) -> list[Probe]:
    """Give the probes of extreme values: zeros, tiny and huge blocks, and subnormals.

    `block` is the tile that holds whole blocks, in every direction that is cast.
    """
    gains = narrower or _GAINS[x.dtype]

    def scaled(
        factors: list[float], tile: Size = block, judge: Callable[[Tensor], Judge] = judge_of
    ) -> Callable[[Generator], InputChange]:
        def make(generator: Generator) -> InputChange:
            values = normal(x.shape, generator).clamp_(-_WIDEST, _WIDEST)
            values = values.mul_(by_block(factors, x.shape, tile, generator)).to(x.dtype)
            return InputChange(values, judge(values), within=partial(within, values))

        return make

    def within(values: Tensor, bound: Bound) -> Judge:
        floor = bound.least_scale * (1 + FLOAT32_SLACK)
        return _altered(judge_of(values), partial(_with_floor, floor))

    def flushing(values: Tensor) -> Judge:
        judge = judge_of(values)
        lenient = _altered(judge, lambda part: replace(part, negligible=_NEGLIGIBLE))
        return Remarking(lenient, judge, _FLUSHES)

    def flooring(values: Tensor) -> Judge:
        judge = judge_of(values)
        return Remarking(judge, _altered(judge, _without_floor), _RAISES)

    ordinary = [0.0, 1.0] * (len(gains.tiny) // 2)
    probes = [
        Probe("zero-blocks", scaled([0.0, 1.0])),
        Probe("all-zeros", scaled([0.0])),
        Probe("tiny-blocks", scaled([*gains.tiny, 1.0], judge=flooring)),
        Probe("tiny-matrix", scaled([gains.whole])),
        Probe("huge-blocks", scaled(gains.huge)),
        Probe("spread-values", scaled(powers(-20, 0), tile=(1, 1))),
        Probe("mixed-blocks", scaled([*gains.tiny, *ordinary, *gains.huge]), each="kernel"),
    ]
    if x.dtype == torch.bfloat16 and not narrower:
        probes.append(Probe("subnormals", scaled([*powers(-133, -118), 1.0], judge=flushing)))
    return probes


def fp4_ties(x: Tensor, block_size: int, generator: Generator) -> Tensor:
    """Make a matrix of values that lie half way between E2M1 codes.

    Each block's amax is 6 times a power of two, so a global scale of 1 leaves the ties exact.
    """
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0]
    values = choices([*ties, *(-tie for tie in ties)], x.shape, generator)
    values[:, ::block_size] = 6
    return (values * by_block(powers(-4, 4), x.shape, (1, block_size), generator)).to(x.dtype)


def _without_floor(judge: CastJudge) -> CastJudge:
    """Give the judge with no floor on its scales, unless they are float32.

    Every float32 scale has some floor, so only that of a narrow scale is worth a note.
    """
    if judge.scheme.scale_dtype == torch.float32:
        return judge
    return _with_floor(0.0, judge)


def _with_floor(floor: float, judge: CastJudge) -> CastJudge:
    return replace(judge, scheme=replace(judge.scheme, scale_floor=floor))


def _altered(judge: Judge, alter: Callable[[CastJudge], CastJudge]) -> Judge:
    if isinstance(judge, Several):
        return Several({name: _altered(part, alter) for name, part in judge.parts.items()})
    return alter(judge) if isinstance(judge, CastJudge) else judge
