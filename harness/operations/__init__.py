"""The builders. Each owns an operation's inputs, reference, tolerance and counts."""

import os
from dataclasses import dataclass

import torch

from narrowbench.harness.operations.problem import Problem
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import UnmetNeedError
from narrowbench.harness.records.job import resolve
from narrowbench.harness.records.operations import descriptions
from narrowbench.harness.records.operations.description import Description


@dataclass(frozen=True)
class Operation:
    description: Description

    @property
    def revision(self) -> int:
        return self.description.revision

    def build(self, case: Case, device: torch.device) -> Problem:
        if footprint := self.description.footprint:
            _require_memory(footprint(case), device)
        problem: Problem = resolve(self.description.builder)(case, device)
        return problem


def _require_memory(needed: float, device: torch.device) -> None:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > total:
        raise UnmetNeedError(
            f"needs about {needed / 2**30:.0f} GiB of memory to be checked; "
            f"this device has {total / 2**30:.0f}"
        )


OPERATIONS = {name: Operation(item) for name, item in descriptions().items()}
