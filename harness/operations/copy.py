"""A device-to-device copy: the memory ceiling."""

from functools import partial

import torch
from torch import Tensor

from narrowbench.harness.judges.dense import EXACT, DenseJudge
from narrowbench.harness.operations.draws import normal_like
from narrowbench.harness.operations.operands import cast_source
from narrowbench.harness.operations.problem import Problem
from narrowbench.harness.records.cases import Case


def copy(case: Case, device: torch.device) -> Problem:
    source = cast_source(case, device)
    return Problem(
        inputs=source,
        operands=(source,),
        judge=_same_as(source.clone()),
        live_operand=source,
        draw=partial(normal_like, source),
        judge_of=_same_as,
    )


def _same_as(values: Tensor) -> DenseJudge:
    return DenseJudge(values, values.dtype, EXACT)
