"""Call a kernel on poisoned memory, and judge what it gives."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from narrowbench.harness.adapters import Adapter, Prepared
from narrowbench.harness.base.poison import poison_free_memory, poison_outputs, poisoning_new_memory
from narrowbench.harness.checking.guard import Guard
from narrowbench.harness.judges import Judge, WrongResultError
from narrowbench.harness.judges.accuracy import Errors
from narrowbench.harness.operations.problem import Change, Problem


@dataclass(frozen=True)
class Subject:
    """A kernel that has been prepared for a problem."""

    kernel: Prepared
    problem: Problem
    guard: Guard | None = None

    @classmethod
    def prepare(cls, adapter: Adapter, problem: Problem, guard: Guard | None = None) -> "Subject":
        with guarded(guard), poisoning_new_memory(problem.live_operand.device):
            return cls(adapter.prepare(problem.inputs), problem, guard)

    @property
    def device(self) -> torch.device:
        return self.problem.live_operand.device

    def call(self) -> Any:
        """Give the outputs as they stand when the call returns."""
        with guarded(self.guard), poisoning_new_memory(self.device):
            raw = self.kernel.run()
        return plain(raw)

    def run(self) -> Any:
        """Give the finished outputs of a call whose new memory was all poisoned."""
        poison_free_memory(self.device, self.problem.judge.output_sizes)
        self.synchronize()
        raw = self.call()
        self.synchronize()
        return raw

    def judge(self, raw: Any, by: Judge | None = None) -> Errors:
        """The outputs are spoilt afterwards, in case the next call hands back the same buffers."""
        try:
            return (by or self.problem.judge)(self.kernel.decode(raw))
        finally:
            poison_outputs(raw)

    def try_change(self, change: Change) -> None:
        with self.holding(change.values):
            raw = self.run()
        self.judge(raw, change.judge)

    @contextmanager
    def holding(self, values: Tensor) -> Iterator[None]:
        """Writing through `data` leaves no mark on the tensor by which a cache could tell."""
        operand = self.problem.live_operand.data
        own = operand.clone()
        operand.copy_(values)
        try:
            yield
        finally:
            operand.copy_(own)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def plain(raw: Any) -> Any:
    """Refuse anything that could run code when it is read, after the timer has stopped."""
    kind = type(raw)
    if kind is Tensor or kind is torch.nn.Parameter:
        if raw.layout != torch.strided or Tensor.is_neg(raw) or Tensor.is_conj(raw):
            raise WrongResultError("an output is a sparse or a lazy view, not a plain tensor")
        return Tensor.detach(raw)  # This leaves the object's own attributes behind.
    for sequence in (tuple, list):
        if issubclass(kind, sequence) and kind.__iter__ is sequence.__iter__:
            return [plain(item) for item in raw]
    if raw is None:
        return None
    raise WrongResultError(f"an output is a {kind.__name__}, not a plain tensor, tuple or list")


@contextmanager
def guarded(guard: Guard | None) -> Iterator[None]:
    try:
        yield
    finally:
        if guard:
            guard.restore()


@contextmanager
def failing(when: str) -> Iterator[None]:
    """Say when a fault showed."""
    try:
        yield
    except WrongResultError as fault:
        raise WrongResultError(f"{when}: {fault}", fault.found) from None


def seeded(seed: int, name: str, device: torch.device) -> Generator:
    """A probe gets the same values from a seed, whatever ran before it."""
    key = hashlib.sha256(f"{seed} {name}".encode()).digest()
    return Generator(device).manual_seed(int.from_bytes(key[:7], "little"))


def quick_check(kernel: Prepared, problem: Problem, when: str) -> None:
    """The first call and one set of fresh inputs, for commands that store no time."""
    subject = Subject(kernel, problem)
    with failing(when):
        subject.judge(subject.run())
        subject.try_change(problem.change(problem.draw(seeded(0, "fresh", subject.device))))
