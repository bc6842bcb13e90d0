"""A device-to-device copy: the memory ceiling."""

import torch

from harness.judges.dense import EXACT, DenseJudge
from harness.operations.operands import operand
from harness.operations.problem import Problem
from harness.records.cells import Case


def copy(case: Case, device: torch.device) -> Problem:
    source = operand(case, "a", device)
    return Problem(
        inputs=source,
        operands=(source,),
        judge=DenseJudge(source.clone(), source.dtype, EXACT),
        live_operand=source,
    )
