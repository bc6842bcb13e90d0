"""A device-to-device copy: the memory ceiling."""

import torch

from narrowbench.harness.judges.dense import EXACT, DenseJudge
from narrowbench.harness.operations.operands import cast_source
from narrowbench.harness.operations.problem import Change, Problem
from narrowbench.harness.records.cases import Case


def copy(case: Case, device: torch.device) -> Problem:
    source = cast_source(case, device)
    return Problem(
        inputs=source,
        operands=(source,),
        judge=DenseJudge(source.clone(), source.dtype, EXACT),
        live_operand=source,
        change=lambda: Change(-source, DenseJudge(-source, source.dtype, EXACT)),
    )
