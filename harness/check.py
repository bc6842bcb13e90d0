"""Decide whether a kernel is right."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from harness.accuracy import Errors
from harness.adapters import Prepared
from harness.judges import WrongResultError
from harness.operations.problem import Problem
from harness.poison import poison_free_memory, poison_outputs


def check(kernel: Prepared, problem: Problem, when: str) -> tuple[Any, Errors]:
    """Run the kernel on poisoned memory; give its decoded output and errors, or raise."""
    # This call compiles, and shows which buffers the kernel returns.
    poison_outputs(_run(kernel, problem))
    stale = _fault_when_negated(kernel, problem, when)
    output = kernel.decode(_run(kernel, problem))
    found = judge(output, problem, when)
    # A kernel that is always wrong should not be called stale.
    if stale:
        raise stale
    return output, found


def judge(output: Any, problem: Problem, when: str, sign: int = 1) -> Errors:
    try:
        return problem.judge(output, sign)
    except WrongResultError as fault:
        raise WrongResultError(f"{when}: {fault}", fault.found) from None


def _fault_when_negated(kernel: Prepared, problem: Problem, when: str) -> WrongResultError | None:
    with _negated(problem.live_operand):
        raw = _run(kernel, problem)
    try:
        when = f"{when}, stale or wrong once an operand had changed in place"
        judge(kernel.decode(raw), problem, when, sign=-1)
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
def _negated(operand: Tensor) -> Iterator[None]:
    """Flip every sign bit in place, which works for types that torch cannot negate."""
    size = operand.element_size()
    top_bytes = operand.view(torch.uint8)[..., size - 1 :: size]
    # Plain bytes hold two FP4 codes.
    sign_bits = 0x88 if operand.dtype == torch.uint8 else 0x80
    top_bytes ^= sign_bits
    try:
        yield
    finally:
        top_bytes ^= sign_bits
