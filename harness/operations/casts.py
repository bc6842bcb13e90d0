"""Casts of one M x K matrix to a block format."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Generator, Tensor

from narrowbench.harness.base.inputs import rows_per_chunk
from narrowbench.harness.formats import Quantized, hadamard, nvfp4
from narrowbench.harness.formats.elements import E2M1, E4M3
from narrowbench.harness.formats.fp8_block import quantize_fp8_block
from narrowbench.harness.formats.mx import quantize_mx
from narrowbench.harness.judges import Judge, Remarking, Several
from narrowbench.harness.judges.accuracy import errors
from narrowbench.harness.judges.casts import CastJudge
from narrowbench.harness.judges.dense import EXACT, ROUNDING, DenseJudge
from narrowbench.harness.judges.schemes import FLOAT32_SLACK, FP8_ROWS, NVFP4, CastScheme, mx_scheme
from narrowbench.harness.operations.cast_probes import fp4_ties, probe_values
from narrowbench.harness.operations.draws import normal, normal_like
from narrowbench.harness.operations.operands import cast_source
from narrowbench.harness.operations.problem import InputChange, Probe, Problem
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import require_multiples
from narrowbench.harness.records.operations.casts import MX_MODES, CastMode

ELEMENTS = {"mxfp8": E4M3, "mxfp4": E2M1}
# torchao's benchmark multiplies its normal values by this.
_MX_GAIN = 1000
# TransformerEngine rounds the transform to BF16. Others need not.
_AFTER_TRANSFORM = replace(NVFP4, slack=2.0**-8 + FLOAT32_SLACK)


@dataclass(frozen=True)
class MxInputs:
    x: Tensor
    mode: CastMode
    block_size: int


@dataclass(frozen=True)
class Nvfp4Inputs:
    x: Tensor
    global_scale: Tensor  # One float32: the encode scale.


@dataclass(frozen=True)
class RhtInputs:
    x: Tensor
    stochastic: bool


def fp8_quant(case: Case, device: torch.device) -> Problem:
    require_multiples(case, {"k": FP8_ROWS.block_size})
    x = cast_source(case, device)
    return _problem(
        x,
        x,
        (1, FP8_ROWS.block_size),
        lambda values: {"rows": CastJudge(values, FP8_ROWS)},
        lambda judge: _decoded(judge.source, quantize_fp8_block),
    )


def nvfp4_quant(case: Case, device: torch.device) -> Problem:
    require_multiples(case, {"k": nvfp4.BLOCK_SIZE})
    x = cast_source(case, device)

    def pose(x: Tensor, scale: Tensor) -> Problem:
        inputs, number = Nvfp4Inputs(x, scale.reshape(1).to(device)), scale.item()
        problem = _problem(
            inputs,
            x,
            (1, nvfp4.BLOCK_SIZE),
            lambda values: {"rows": CastJudge(values, NVFP4, global_scale=number)},
            _nvfp4_reference,
        )

        def rescale() -> InputChange:
            judge = CastJudge(x.clone(), NVFP4, global_scale=number / 2)
            return InputChange(x.clone(), judge, [(inputs.global_scale, inputs.global_scale / 2)])

        return replace(problem, operands=(x, inputs.global_scale), rescale=rescale)

    def with_gain(gain: float, generator: Generator) -> Problem:
        values = (normal(x.shape, generator) * gain).to(x.dtype)
        return pose(values, nvfp4.default_global_scale(values))

    def ties(generator: Generator) -> Problem:
        values = fp4_ties(x, nvfp4.BLOCK_SIZE, generator)
        problem = pose(values, torch.ones(()))
        exact = CastJudge(values.clone(), replace(NVFP4, exact_division=True))
        return replace(problem, judge=Remarking(problem.judge, exact, "rounds ties not to even"))

    problem = pose(x, nvfp4.default_global_scale(x))
    # The global scale then leaves FP16's range upwards, or falls under 1.
    gains = {"large-global-scale": 2.0**-10, "small-global-scale": 2.0**12}
    scaled = [Probe(name, partial(with_gain, gain)) for name, gain in gains.items()]
    return replace(problem, probes=[*problem.probes, Probe("ties", ties), *scaled])


def mx_cast(case: Case, device: torch.device) -> Problem:
    mode, size = MX_MODES[str(case["mode"])], int(case["block_size"])
    # Two FP4 codes share a byte.
    multiple = math.lcm(size, 2) if mode.format == "mxfp4" else size
    require_multiples(case, {"km"[dim]: multiple for dim in mode.dims})
    x = cast_source(case, device)
    if "tensor" not in case:
        x *= _MX_GAIN
    inputs = MxInputs(x, mode, size)
    block = (size if 1 in mode.dims else 1), (size if 0 in mode.dims else 1)

    def views(values: Tensor) -> dict[str, Tensor]:
        return {f"dim{dim}": values.T.contiguous() if dim else values for dim in mode.dims}

    if mode.format is None:
        return _normalizing(inputs, block, views)
    element, scaling = ELEMENTS[mode.format], str(mode.scaling)
    quantize = partial(quantize_mx, element, scaling=scaling, block_size=size)
    scheme = mx_scheme(element, scaling, size)
    return _problem(
        inputs,
        x,
        block,
        lambda values: {name: CastJudge(view, scheme) for name, view in views(values).items()},
        lambda judge: _decoded(judge.source, quantize),
        format_error=lambda each: each[0],
    )


def nvfp4_rht(case: Case, device: torch.device) -> Problem:
    """Build the training cast: both amaxes, then NVFP4(x) and NVFP4(RHT(x transposed)).

    That takes two reads.
    """
    require_multiples(case, {"m": hadamard.SIZE, "k": nvfp4.BLOCK_SIZE})
    inputs = RhtInputs(cast_source(case, device), stochastic=case["rounding"] == "stochastic")

    def judge(source: Tensor, scheme: CastScheme) -> CastJudge:
        scale = nvfp4.default_global_scale(source).item()
        options = {"finds_global_scale": True, "stochastic": inputs.stochastic}
        return CastJudge(source, scheme, None, scale, **options)

    def judges(values: Tensor) -> dict[str, CastJudge]:
        rotated = _by_rows(values.T, hadamard.hadamard_transform)
        return {"rows": judge(values, NVFP4), "columns": judge(rotated, _AFTER_TRANSFORM)}

    def reference(judge: CastJudge) -> Tensor:
        rounded = judge.source.bfloat16()
        scale = nvfp4.default_global_scale(rounded).item()
        return _nvfp4_reference(replace(judge, source=rounded, global_scale=scale))

    problem = _problem(inputs, inputs.x, (hadamard.SIZE, nvfp4.BLOCK_SIZE), judges, reference)
    return replace(problem, reads=2, is_random=inputs.stochastic)


def _problem(
    inputs: object,
    x: Tensor,
    block: tuple[int, int],
    judges_of: Callable[[Tensor], dict[str, CastJudge]],
    reference_of: Callable[[CastJudge], Tensor],
    format_error: Callable[[list[float]], float] = max,
) -> Problem:
    def judge_of(values: Tensor) -> Judge:
        return _joined(judges_of(values))

    timed, losses = {}, []
    for name, judge in judges_of(x.clone()).items():
        reference = reference_of(judge)
        timed[name] = replace(judge, reference=reference)
        losses.append(errors(reference, judge.source).whole)
    return Problem(
        inputs=inputs,
        operands=(x,),
        judge=_joined(timed),
        live_operand=x,
        draw=partial(normal_like, x),
        judge_of=judge_of,
        probes=probe_values(x, block, judge_of),
        format_error=format_error(losses),
    )


def _joined(parts: dict[str, CastJudge]) -> Judge:
    return Several(dict(parts)) if len(parts) > 1 else next(iter(parts.values()))


def _decoded(source: Tensor, quantize: Callable[[Tensor], Quantized]) -> Tensor:
    return _by_rows(source, lambda rows: quantize(rows).dequantize())


def _nvfp4_reference(judge: CastJudge) -> Tensor:
    rounding = "stochastic" if judge.stochastic else "nearest"
    quantize = partial(nvfp4.quantize_nvfp4, global_scale=judge.global_scale, rounding=rounding)
    return _decoded(judge.source, quantize)


def _normalizing(
    inputs: MxInputs, block: tuple[int, int], views: Callable[[Tensor], dict[str, Tensor]]
) -> Problem:
    def judge_of(values: Tensor) -> Judge:
        return Several(
            {
                f"{dim} {name}": judge
                for dim, view in views(values).items()
                for name, judge in _normalizing_judges(view, inputs.block_size).items()
            }
        )

    x = inputs.x
    return Problem(
        inputs=inputs,
        operands=(x,),
        judge=judge_of(x),
        live_operand=x,
        draw=partial(normal_like, x),
        judge_of=judge_of,
        # These modes have no scales, and their judge has no allowance for flushing.
        probes=[probe for probe in probe_values(x, block, judge_of) if probe.name != "subnormals"],
    )


def _normalizing_judges(source: Tensor, size: int) -> dict[str, Judge]:
    blocks = source.reshape(len(source), -1, size).float()
    maxima = blocks.abs().amax(dim=2, keepdim=True)
    values = torch.where(maxima > 0, blocks / maxima, 0).flatten(1)
    return {
        "values": DenseJudge(values, source.dtype, ROUNDING[source.dtype], contiguous=True),
        "maxima": DenseJudge(maxima.flatten(1), source.dtype, EXACT),
    }


def _by_rows(x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `compute` to a chunk of rows at a time.

    The references work in float64, which would not fit for a whole large matrix.
    """
    result, step = x.new_empty(x.shape, dtype=torch.float32), rows_per_chunk(x.shape[1])
    for rows, target in zip(x.split(step), result.split(step), strict=True):
        target.copy_(compute(rows))
    return result
