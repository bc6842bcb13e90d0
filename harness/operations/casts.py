"""Casts of one M x K matrix to a block format."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from harness.accuracy import errors
from harness.formats import Quantized, hadamard, nvfp4
from harness.formats.elements import E2M1, E4M3
from harness.formats.fp8_block import quantize_fp8_block
from harness.formats.mx import quantize_mx
from harness.inputs import rows_per_chunk
from harness.judges import Judge, Several
from harness.judges.casts import CastJudge
from harness.judges.dense import EXACT, ROUNDING, DenseJudge
from harness.judges.schemes import FLOAT32_SLACK, FP8_ROWS, NVFP4, Scheme, mx_scheme
from harness.operations.modes import CastMode
from harness.operations.operands import operand
from harness.operations.problem import Problem
from harness.records.cells import Case, require_multiples

ELEMENTS = {"mxfp8": E4M3, "mxfp4": E2M1}
# torchao's benchmark multiplies its normal values by this.
_MX_GAIN = 1000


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
    x = operand(case, "a", device)
    return _problem(x, x, _judge(x, FP8_ROWS, quantize_fp8_block))


def nvfp4_quant(case: Case, device: torch.device) -> Problem:
    require_multiples(case, {"k": nvfp4.BLOCK_SIZE})
    x = operand(case, "a", device)
    inputs = Nvfp4Inputs(x, nvfp4.default_global_scale(x).reshape(1).to(device))
    return replace(_problem(inputs, x, _nvfp4_judge(x)), operands=(x, inputs.global_scale))


def mx_cast(case: Case, device: torch.device) -> Problem:
    mode, size = CastMode.parse(str(case["mode"])), int(case["block_size"])
    # Two FP4 codes share a byte.
    multiple = math.lcm(size, 2) if mode.format == "mxfp4" else size
    require_multiples(case, {"km"[dim]: multiple for dim in mode.dims})
    x = operand(case, "a", device)
    if "tensor" not in case:
        x *= _MX_GAIN
    inputs, views = MxInputs(x, mode, size), {dim: x.T if dim else x for dim in mode.dims}
    if mode.format is None:
        parts = {
            f"dim{dim} {name}": judge
            for dim, view in views.items()
            for name, judge in _normalizing_judges(view, size).items()
        }
        return Problem(inputs=inputs, operands=(x,), judge=Several(parts), live_operand=x)

    element, scaling = ELEMENTS[mode.format], str(mode.scaling)
    quantize = partial(quantize_mx, element, scaling=scaling, block_size=size)
    scheme = mx_scheme(element, scaling, size)
    judges = {f"dim{dim}": _judge(view, scheme, quantize) for dim, view in views.items()}
    problem = _problem(inputs, x, next(iter(judges.values())))
    return replace(problem, judge=Several(dict(judges))) if len(judges) > 1 else problem


def nvfp4_rht(case: Case, device: torch.device) -> Problem:
    """Both amaxes, then NVFP4(x) and NVFP4(RHT(x transposed)). That takes two reads."""
    require_multiples(case, {"m": hadamard.SIZE, "k": nvfp4.BLOCK_SIZE})
    x, rounding = operand(case, "a", device), str(case["rounding"])
    rotated = _by_rows(x.T, hadamard.hadamard_transform)
    # TransformerEngine rounds the transform to BF16. Others need not.
    columns = replace(
        _nvfp4_judge(rotated.bfloat16(), rounding),
        source=rotated,
        scheme=replace(NVFP4, slack=2.0**-8 + FLOAT32_SLACK),
        global_scale=nvfp4.default_global_scale(rotated).item(),
    )
    judges = {"rows": _nvfp4_judge(x, rounding), "columns": columns}
    return Problem(
        inputs=RhtInputs(x, stochastic=rounding == "stochastic"),
        operands=(x,),
        judge=Several({name: replace(j, finds_global_scale=True) for name, j in judges.items()}),
        live_operand=x,
        reads=2,
        format_error=max(map(_format_error, judges.values())),
    )


def _problem(inputs: object, x: Tensor, judge: CastJudge) -> Problem:
    return Problem(
        inputs=inputs, operands=(x,), judge=judge, live_operand=x, format_error=_format_error(judge)
    )


def _format_error(judge: CastJudge) -> float:
    return errors(judge.reference, judge.source).whole


def _judge(source: Tensor, scheme: Scheme, quantize: Callable[[Tensor], Quantized]) -> CastJudge:
    source = source.clone(memory_format=torch.contiguous_format)
    return CastJudge(source, scheme, _by_rows(source, lambda rows: quantize(rows).dequantize()))


def _nvfp4_judge(source: Tensor, rounding: str = "nearest") -> CastJudge:
    scale = nvfp4.default_global_scale(source)
    judge = _judge(
        source,
        NVFP4,
        lambda rows: nvfp4.quantize_nvfp4(rows, global_scale=scale, rounding=rounding),
    )
    return replace(judge, global_scale=scale.item(), stochastic=rounding == "stochastic")


def _normalizing_judges(source: Tensor, size: int) -> dict[str, Judge]:
    blocks = source.reshape(len(source), -1, size).float()
    maxima = blocks.abs().amax(dim=2, keepdim=True)
    values = torch.where(maxima > 0, blocks / maxima, 0).flatten(1)
    return {
        "values": DenseJudge(values, source.dtype, ROUNDING[source.dtype], contiguous=True),
        "maxima": DenseJudge(maxima.flatten(1), source.dtype, EXACT, follows_sign=False),
    }


def _by_rows(x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """The references work in float64, which would not fit for a whole large matrix."""
    result, step = x.new_empty(x.shape, dtype=torch.float32), rows_per_chunk(x.shape[1])
    for rows, target in zip(x.split(step), result.split(step), strict=True):
        target.copy_(compute(rows))
    return result
