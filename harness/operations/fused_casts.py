"""The step before a product, together with the FP8 cast of its result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Generator, Tensor

from narrowbench.harness.base.inputs import gaussian
from narrowbench.harness.formats.fp8_block import quantize_fp8_block
from narrowbench.harness.judges.accuracy import errors
from narrowbench.harness.judges.casts import CastJudge
from narrowbench.harness.judges.schemes import FP8_ROWS
from narrowbench.harness.operations.cast_probes import Gains, probe_values
from narrowbench.harness.operations.draws import by_block, choices, normal, normal_like, powers
from narrowbench.harness.operations.problem import Probe, Problem
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import require_multiples

# An unfused pair rounds to BF16 twice before the cast.
_SCHEME = replace(FP8_ROWS, slack=2.0**-7 + 2.0**-12)
# A product of two of these, or a sum of their squares, stays within float32.
_GAINS = Gains(powers(-30, -4), powers(6, 50), 2.0**-20)


@dataclass(frozen=True)
class NormInputs:
    x: Tensor
    weight: Tensor
    epsilon: float = 1e-6


def silu_quant(case: Case, device: torch.device) -> Problem:
    """Build SiLU(gate) times up, cast to FP8.

    The input is M x 2K: the gate, and then the up projection.
    """
    require_multiples(case, {"k": _SCHEME.block_size})
    x = gaussian(int(case["m"]), 2 * int(case["k"]), "a", device)

    def activated(values: Tensor) -> Tensor:
        gate, up = values.chunk(2, dim=1)
        return torch.nn.functional.silu(gate.double()).mul_(up)

    return _problem(x, (x,), activated)


def rms_norm_quant(case: Case, device: torch.device) -> Problem:
    require_multiples(case, {"k": _SCHEME.block_size})
    x = gaussian(int(case["m"]), int(case["k"]), "a", device)
    weight = gaussian(1, x.shape[1], "norm", device)[0] / 4 + 1

    def with_epsilon(epsilon: float, generator: Generator) -> Problem:
        """Build a norm whose rows' mean squares lie around epsilon, where it matters most."""
        sizes = by_block(powers(-2, 2), x.shape, (1, x.shape[1]), generator) * epsilon**0.5
        return _norm(NormInputs((normal(x.shape, generator) * sizes).bfloat16(), weight, epsilon))

    def with_wide_weights(generator: Generator) -> Problem:
        sizes = choices([0.0, *powers(-8, 8)], weight.shape, generator)
        return _norm(NormInputs(x, (normal(weight.shape, generator) * sizes).bfloat16()))

    problem = _norm(NormInputs(x, weight))
    probes = [
        Probe("small-epsilon", partial(with_epsilon, 1e-12)),
        Probe("large-epsilon", partial(with_epsilon, 1e-5)),
        Probe("wide-weights", with_wide_weights),
    ]
    return replace(problem, probes=[*problem.probes, *probes])


def _norm(inputs: NormInputs) -> Problem:
    def normalized(values: Tensor) -> Tensor:
        wide = values.double()
        return wide.mul_((wide.square().mean(1, True) + inputs.epsilon).rsqrt()).mul_(inputs.weight)

    return _problem(inputs, (inputs.x, inputs.weight), normalized)


def _problem(
    inputs: object, operands: tuple[Tensor, ...], before: Callable[[Tensor], Tensor]
) -> Problem:
    def judge_of(values: Tensor) -> CastJudge:
        return CastJudge(before(values).float(), _SCHEME)

    judge = judge_of(x := operands[0])
    reference = quantize_fp8_block(judge.source).dequantize()
    return Problem(
        inputs=inputs,
        operands=operands,
        judge=replace(judge, reference=reference),
        live_operand=x,
        draw=partial(normal_like, x),
        judge_of=judge_of,
        probes=probe_values(x, (1, _SCHEME.block_size), judge_of, _GAINS),
        format_error=errors(reference, judge.source).whole,
    )
