"""Decide whether a kernel is right."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.adapters import Prepared
from narrowbench.harness.base.poison import poison_free_memory, poison_outputs
from narrowbench.harness.judges import Judge, WrongResultError
from narrowbench.harness.judges.accuracy import Errors
from narrowbench.harness.operations.problem import Problem


def check(kernel: Prepared, problem: Problem, when: str) -> tuple[Any, Errors]:
    """Run the kernel on poisoned memory; give its decoded output and errors, or raise."""
    # This call compiles, and shows which buffers the kernel returns.
    poison_outputs(_run(kernel, problem))
    stale = _fault_when_changed(kernel, problem, when)
    output = kernel.decode(_run(kernel, problem))
    found = judge(output, problem.judge, when)
    # A kernel that is always wrong should not be called stale.
    if stale:
        raise stale
    return output, found


def judge(output: Any, by: Judge, when: str) -> Errors:
    try:
        return by(output)
    except WrongResultError as fault:
        raise WrongResultError(f"{when}: {fault}", fault.found) from None


def _fault_when_changed(kernel: Prepared, problem: Problem, when: str) -> WrongResultError | None:
    change = problem.change()
    with _holding(problem.live_operand, change.values):
        raw = _run(kernel, problem)
    try:
        when = f"{when}, stale or wrong once an operand had changed in place"
        judge(kernel.decode(raw), change.judge, when)
    except WrongResultError as fault:
        return fault
    finally:
        poison_outputs(raw)
    return None


def _run(kernel: Prepared, problem: Problem) -> Any:
    device = problem.live_operand.device
    poison_free_memory(device, problem.judge.output_sizes)
    # The kernel may work on a stream of its own.
    _synchronize(device)
    raw = kernel.run()
    _synchronize(device)
    return raw


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


@contextmanager
def _holding(operand: Tensor, values: Tensor) -> Iterator[None]:
    own = operand.clone()
    operand.copy_(values)
    try:
        yield
    finally:
        operand.copy_(own)
