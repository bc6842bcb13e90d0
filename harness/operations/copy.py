"""A device-to-device copy: the memory ceiling."""

import torch

from harness.accuracy import Errors
from harness.inputs import gaussian
from harness.operations.problem import Problem
from harness.records.cells import Case


def copy(case: Case, device: torch.device) -> Problem:
    source = gaussian(int(case["m"]), int(case["k"]), "a", device)
    return Problem(
        inputs=source,
        operands=(source,),
        reference=source.clone(),
        output_dtype=source.dtype,
        tolerance=Errors(whole=0.0, row=0.0, element=0.0),
        live_operand=source,
        flops=0,
    )
