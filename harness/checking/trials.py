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
from narrowbench.harness.judges import WrongResultError, wrong_form
from narrowbench.harness.judges.accuracy import Errors
from narrowbench.harness.operations.problem import InputChange, Problem, Writes
from narrowbench.harness.records.reasons import Value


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

    def judge(self, raw: Any) -> Errors:
        """Judge the outputs, then spoil them in case the next call hands back the same buffers."""
        try:
            return self.problem.judge(self.kernel.decode(raw))
        finally:
            poison_outputs(raw)

    def try_change(self, change: InputChange) -> None:
        with holding([(self.problem.live_operand, change.values), *change.others]):
            self._plan(change)
            raw = self.run()
            # Which rows of an output count may depend on the operands that changed.
            decoded = self.kernel.decode(raw)
        self._plan(change)
        try:
            change.judge(decoded)
        finally:
            poison_outputs(raw)

    def _plan(self, change: InputChange) -> None:
        if self.kernel.plan and change.others:
            self.kernel.plan()

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


@contextmanager
def holding(writes: Writes) -> Iterator[None]:
    """Give operands other values for a while. Through `data`, no cache can see the write."""
    saved = [(operand.data, operand.clone()) for operand, _ in writes]
    for operand, values in writes:
        operand.data.copy_(values)
    try:
        yield
    finally:
        for operand, own in saved:
            operand.copy_(own)


def plain(raw: Any) -> Any:
    """Refuse anything that could run code when it is read, after the timer has stopped."""
    kind = type(raw)
    if kind is Tensor or kind is torch.nn.Parameter:
        if raw.layout != torch.strided or Tensor.is_neg(raw) or Tensor.is_conj(raw):
            raise wrong_form("an output", "a sparse or a lazy view", "a plain tensor")
        return Tensor.detach(raw)  # This leaves the object's own attributes behind.
    for sequence in (tuple, list):
        if issubclass(kind, sequence) and kind.__iter__ is sequence.__iter__:
            return [plain(item) for item in raw]
    if raw is None:
        return None
    raise wrong_form("an output", f"a {kind.__name__}", "a plain tensor, tuple or list")


@contextmanager
def guarded(guard: Guard | None) -> Iterator[None]:
    try:
        yield
    finally:
        if guard:
            guard.restore()


@contextmanager
def failing(**when: Value) -> Iterator[None]:
    """Add to a fault's reason the fields that say when it showed."""
    try:
        yield
    except WrongResultError as fault:
        raise fault.adding(**when) from None


def seeded(seed: int, name: str, device: torch.device) -> Generator:
    """Make a probe's own generator, so that a seed gives it the same values whatever ran before."""
    key = hashlib.sha256(f"{seed} {name}".encode()).digest()
    return Generator(device).manual_seed(int.from_bytes(key[:7], "little"))


def quick_check(kernel: Prepared, problem: Problem) -> None:
    """Judge the first call and one set of fresh inputs, for commands that store no time."""
    subject = Subject(kernel, problem)
    with failing(step="first-call"):
        subject.judge(subject.run())
    with failing(step="fresh-before"):
        subject.try_change(problem.fresh(seeded(0, "fresh", subject.device)))
