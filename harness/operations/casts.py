"""Casts of one M x K matrix to a block format."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from narrowbench.harness.base.inputs import rows_per_chunk
from narrowbench.harness.formats import Quantized, hadamard, nvfp4
from narrowbench.harness.formats.elements import E2M1, E4M3
from narrowbench.harness.formats.fp8_block import quantize_fp8_block
from narrowbench.harness.formats.mx import quantize_mx
from narrowbench.harness.judges import Judge, Several
from narrowbench.harness.judges.accuracy import errors
from narrowbench.harness.judges.casts import CastJudge
from narrowbench.harness.judges.dense import EXACT, ROUNDING, DenseJudge
from narrowbench.harness.judges.schemes import FLOAT32_SLACK, FP8_ROWS, NVFP4, Scheme, mx_scheme
from narrowbench.harness.operations.operands import cast_source
from narrowbench.harness.operations.problem import Change, Problem
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import require_multiples
from narrowbench.harness.records.operations.casts import MX_MODES, CastMode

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
    x = cast_source(case, device)
    return _problem(x, x, {"rows": _judge(x, FP8_ROWS, quantize_fp8_block)})


def nvfp4_quant(case: Case, device: torch.device) -> Problem:
    require_multiples(case, {"k": nvfp4.BLOCK_SIZE})
    x = cast_source(case, device)
    inputs = Nvfp4Inputs(x, nvfp4.default_global_scale(x).reshape(1).to(device))
    return replace(
        _problem(inputs, x, {"rows": _nvfp4_judge(x)}), operands=(x, inputs.global_scale)
    )


def mx_cast(case: Case, device: torch.device) -> Problem:
    mode, size = MX_MODES[str(case["mode"])], int(case["block_size"])
    # Two FP4 codes share a byte.
    multiple = math.lcm(size, 2) if mode.format == "mxfp4" else size
    require_multiples(case, {"km"[dim]: multiple for dim in mode.dims})
    x = cast_source(case, device)
    if "tensor" not in case:
        x *= _MX_GAIN
    inputs, views = MxInputs(x, mode, size), {dim: x.T if dim else x for dim in mode.dims}
    if mode.format is None:

        def normalizing(sign: int) -> Several:
            return Several(
                {
                    f"dim{dim} {name}": judge
                    for dim, view in views.items()
                    for name, judge in _normalizing_judges(sign * view, size).items()
                }
            )

        return Problem(
            inputs=inputs,
            operands=(x,),
            judge=normalizing(1),
            live_operand=x,
            change=lambda: Change(-x, normalizing(-1)),
        )

    element, scaling = ELEMENTS[mode.format], str(mode.scaling)
    quantize = partial(quantize_mx, element, scaling=scaling, block_size=size)
    scheme = mx_scheme(element, scaling, size)
    judges = {f"dim{dim}": _judge(view, scheme, quantize) for dim, view in views.items()}
    return replace(
        _problem(inputs, x, judges), format_error=_format_error(judges[f"dim{mode.dims[0]}"])
    )


def nvfp4_rht(case: Case, device: torch.device) -> Problem:
    """Both amaxes, then NVFP4(x) and NVFP4(RHT(x transposed)). That takes two reads."""
    require_multiples(case, {"m": hadamard.SIZE, "k": nvfp4.BLOCK_SIZE})
    x, rounding = cast_source(case, device), str(case["rounding"])
    rotated = _by_rows(x.T, hadamard.hadamard_transform)
    # TransformerEngine rounds the transform to BF16. Others need not.
    columns = replace(
        _nvfp4_judge(rotated.bfloat16(), rounding),
        source=rotated,
        scheme=replace(NVFP4, slack=2.0**-8 + FLOAT32_SLACK),
        global_scale=nvfp4.default_global_scale(rotated).item(),
    )
    judges = {"rows": _nvfp4_judge(x, rounding), "columns": columns}
    judges = {name: replace(judge, finds_global_scale=True) for name, judge in judges.items()}
    return replace(_problem(RhtInputs(x, stochastic=rounding == "stochastic"), x, judges), reads=2)


def _problem(inputs: object, x: Tensor, judges: dict[str, CastJudge]) -> Problem:
    def joined(parts: dict[str, CastJudge]) -> Judge:
        return Several(dict(parts)) if len(parts) > 1 else next(iter(parts.values()))

    def change() -> Change:
        mirrored = {
            name: replace(judge, source=-judge.source, reference=-judge.reference)
            for name, judge in judges.items()
        }
        return Change(-x, joined(mirrored))

    return Problem(
        inputs=inputs,
        operands=(x,),
        judge=joined(judges),
        live_operand=x,
        change=change,
        format_error=max(map(_format_error, judges.values())),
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
        "maxima": DenseJudge(maxima.flatten(1), source.dtype, EXACT),
    }


def _by_rows(x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """The references work in float64, which would not fit for a whole large matrix."""
    result, step = x.new_empty(x.shape, dtype=torch.float32), rows_per_chunk(x.shape[1])
    for rows, target in zip(x.split(step), result.split(step), strict=True):
        target.copy_(compute(rows))
    return result
