"""The energy of each window. Negating the signal leaves it as it was."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowbench.harness.base.inputs import gaussian
from narrowbench.harness.judges.dense import ROUNDING, DenseJudge
from narrowbench.harness.operations.problem import Change, Problem
from narrowbench.harness.records.cases import Case


@dataclass(frozen=True)
class EnergyInputs:
    signal: Tensor  # Rows x windows x window size.
    gain: int


def energy(case: Case, device: torch.device) -> Problem:
    rows = math.prod(int(case[axis]) for axis in ("frames", "batch", "heads"))
    windows, size, gain = (int(case[name]) for name in ("windows", "window_size", "gain"))

    def signal_and_judge(stream: str) -> tuple[Tensor, DenseJudge]:
        signal = gaussian(rows, windows * size, stream, device).view(rows, windows, size)
        reference = gain * signal.float().square().sum(2)
        return signal, DenseJudge(reference, torch.bfloat16, ROUNDING[torch.bfloat16])

    signal, judge = signal_and_judge("signal")
    return Problem(
        inputs=EnergyInputs(signal, gain),
        operands=(signal,),
        judge=judge,
        live_operand=signal,
        change=lambda: Change(*signal_and_judge("another signal")),
        flops=2 * signal.numel(),
        math_dtype="bf16",
    )
