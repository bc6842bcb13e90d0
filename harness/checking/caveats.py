"""Judge a probe for a kernel that has a caveat."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from narrowbench.harness.adapters import Adapter, Prepared
from narrowbench.harness.judges import Judge, WrongResultError
from narrowbench.harness.judges.accuracy import Errors
from narrowbench.harness.operations.problem import InputChange, Problem, Within
from narrowbench.harness.records import caveats
from narrowbench.harness.records.caveats import Caveat
from narrowbench.harness.records.cells import Cell

_Trial = TypeVar("_Trial", bound=InputChange | Problem)


class CaveatMetError(Exception):
    """The output fails a probe, but only as far as a caveat allows."""

    def __init__(self, caveat: Caveat) -> None:
        super().__init__(caveat.name)
        self.caveat = caveat


def caveat_of(cell: Cell, adapter: Adapter, kernel: Prepared, probe: str) -> Caveat | None:
    """Find the caveat that this kernel has for this probe. A user's kernel has none."""
    identity = cell.op, cell.impl, kernel.library, kernel.dispatched
    found = (item for item in caveats.CAVEATS if probe in item.probes and item.covers(*identity))
    return None if adapter.is_users else next(found, None)


def bounded(trial: _Trial, caveat: Caveat | None) -> _Trial:
    """Give the trial with a judge that knows the caveat's bound."""
    if not (caveat and caveat.bound and trial.within):
        return trial
    return replace(trial, judge=_BoundedByCaveat(trial.judge, trial.within, caveat))


@dataclass(frozen=True)
class _BoundedByCaveat:
    strict: Judge
    within: Within
    caveat: Caveat

    @property
    def output_sizes(self) -> list[int]:
        return self.strict.output_sizes

    def check_form(self, output: Any) -> None:
        self.strict.check_form(output)

    def __call__(self, output: Any) -> Errors:
        with contextlib.suppress(WrongResultError):
            return self.strict(output)
        assert self.caveat.bound is not None
        self.within(self.caveat.bound)(output)
        raise CaveatMetError(self.caveat)
