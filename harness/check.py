"""Decide whether a kernel is right."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from harness.accuracy import Errors, errors
from harness.adapters import Prepared
from harness.operations.problem import Problem
from harness.poison import poison_free_memory, poison_outputs


class WrongResultError(Exception):
    def __init__(self, reason: str, found: Errors | None = None) -> None:
        super().__init__(reason)
        self.found = found


def check(kernel: Prepared, problem: Problem, when: str) -> tuple[Tensor, Errors]:
    """Run the kernel on poisoned memory; give its decoded output and errors, or raise."""
    # This call compiles, and shows which buffers the kernel returns.
    poison_outputs(_run(kernel, problem))
    with _negated(problem.live_operand):
        negated = _run(kernel, problem)
    negated_output = -kernel.decode(negated)
    poison_outputs(negated)
    del negated

    output = kernel.decode(_run(kernel, problem))
    found = judge(output, problem, when)
    judge(negated_output, problem, f"{when}, stale or wrong once an operand had changed in place")
    return output, found


def judge(output: Tensor, problem: Problem, when: str) -> Errors:
    expected = problem.reference
    wanted = _describe(expected.shape, problem.output_dtype, expected.device)
    given = _describe(output.shape, output.dtype, output.device)
    if given != wanted:
        raise WrongResultError(f"{when}: the output is {given}, not {wanted}")
    found = errors(output, expected)
    if excess := found.excess_over(problem.tolerance):
        raise WrongResultError(f"{when}: {excess}", found)
    return found


def _describe(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> str:
    return f"{tuple(shape)} {dtype} on {device.type}"


def _run(kernel: Prepared, problem: Problem) -> Any:
    device = problem.reference.device
    poison_free_memory(device, problem.output_bytes)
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
    top_bytes ^= 0x80
    try:
        yield
    finally:
        top_bytes ^= 0x80
