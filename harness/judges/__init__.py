"""A judge gives the errors of a decoded output, or raises if it is wrong."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from narrowbench.harness.judges.accuracy import Errors, worst
from narrowbench.harness.records.reasons import Reason, ReasonError, Value
from narrowbench.harness.records.text import counted


class WrongResultError(ReasonError):
    plain_code = "wrong"

    def __init__(self, reason: Reason | str, found: Errors | None = None) -> None:
        super().__init__(reason)
        self.found = found

    def adding(self, **fields: Value) -> "WrongResultError":
        return WrongResultError(self.reason.adding(**fields), self.found)


def wrong_form(what: str, found: str, needed: str) -> WrongResultError:
    return WrongResultError(Reason.of("wrong-form", what=what, found=found, needed=needed))


class RemarkError(Exception):
    """The output is right within a limit that the format or the hardware allows. This names it."""


class Judge(Protocol):
    @property
    def output_sizes(self) -> list[int]:
        """Give the bytes of each tensor that an implementation must write."""

    def check_form(self, output: Any) -> None:
        """Judge only shapes, dtypes and layouts."""

    def __call__(self, output: Any) -> Errors: ...


@dataclass(frozen=True)
class Several:
    """The judge of an operation with more than one output. Its errors are the worst of theirs."""

    parts: dict[str, Judge]

    @property
    def output_sizes(self) -> list[int]:
        return [size for judge in self.parts.values() for size in judge.output_sizes]

    def check_form(self, output: Sequence[Any]) -> None:
        self._for_each(output, lambda judge, part: judge.check_form(part))

    def __call__(self, output: Sequence[Any]) -> Errors:
        return worst(self._for_each(output, lambda judge, part: judge(part)))

    def _for_each(self, output: Sequence[Any], step: Callable[[Judge, Any], Any]) -> list[Any]:
        if len(output) != len(self.parts):
            raise wrong_form("the result", counted(len(output), "output"), str(len(self.parts)))
        found = []
        for (name, judge), part in zip(self.parts.items(), output, strict=True):
            try:
                found.append(step(judge, part))
            except WrongResultError as fault:
                raise fault.adding(output=name) from None
        return found


@dataclass(frozen=True)
class Remarking:
    """What passes `judge` is right. If it fails `finer`, its row gets `remark` as a note."""

    judge: Judge
    finer: Judge
    remark: str

    @property
    def output_sizes(self) -> list[int]:
        return self.judge.output_sizes

    def check_form(self, output: Any) -> None:
        self.judge.check_form(output)

    def __call__(self, output: Any) -> Errors:
        with contextlib.suppress(WrongResultError):
            return self.finer(output)
        self.judge(output)
        raise RemarkError(self.remark)


def first_place(mask: Tensor) -> tuple[int, int]:
    """Give the row and the column of the first true entry."""
    row = int(mask.any(dim=1).byte().argmax())
    return row, int(mask[row].byte().argmax())


def span_text(*bounds: float) -> str:
    return " to ".join(dict.fromkeys(f"{bound + 0.0:.6g}" for bound in sorted(bounds)))


def require_form(
    what: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    forms = (
        (tuple(tensor.shape), tensor.dtype, tensor.device.type),
        (tuple(shape), dtype, device.type),
    )
    if forms[0] != forms[1]:
        given, wanted = ("{} {} on {}".format(*form) for form in forms)
        raise wrong_form(what, given, wanted)


def require_contiguous(tensor: Tensor) -> None:
    """Raise unless the tensor is contiguous.

    A cast down the columns that skipped the transpose would have done less work.
    """
    if not tensor.is_contiguous():
        raise WrongResultError(Reason("scattered-blocks"))
