"""The energy of each window. Negating the signal leaves it as it was."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowbench.harness.base.inputs import gaussian
from narrowbench.harness.judges.dense import ROUNDING, DenseJudge
from narrowbench.harness.operations.draws import normal_like
from narrowbench.harness.operations.problem import Problem
from narrowbench.harness.records.cases import Case


@dataclass(frozen=True)
class EnergyInputs:
    signal: Tensor  # Rows x windows x window size.
    gain: int


def energy(case: Case, device: torch.device) -> Problem:
    rows = math.prod(int(case[axis]) for axis in ("frames", "batch", "heads"))
    windows, size, gain = (int(case[name]) for name in ("windows", "window_size", "gain"))

    def judge_of(signal: Tensor) -> DenseJudge:
        reference = gain * signal.float().square().sum(2)
        return DenseJudge(reference, torch.bfloat16, ROUNDING[torch.bfloat16])

    signal = gaussian(rows, windows * size, "signal", device).view(rows, windows, size)
    return Problem(
        inputs=EnergyInputs(signal, gain),
        operands=(signal,),
        judge=judge_of(signal),
        live_operand=signal,
        draw=lambda generator: normal_like(signal, generator),
        judge_of=judge_of,
        flops=2 * signal.numel(),
        math_dtype="bf16",
    )
