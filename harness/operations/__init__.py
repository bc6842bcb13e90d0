"""The builders. Each owns an operation's inputs, reference, tolerance and counts."""

from dataclasses import dataclass

import torch

from narrowbench.harness.operations.problem import Problem
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.job import resolve
from narrowbench.harness.records.operations import descriptions


@dataclass(frozen=True)
class Operation:
    revision: int
    builder: str

    def build(self, case: Case, device: torch.device) -> Problem:
        problem: Problem = resolve(self.builder)(case, device)
        return problem


OPERATIONS = {name: Operation(item.revision, item.builder) for name, item in descriptions().items()}
