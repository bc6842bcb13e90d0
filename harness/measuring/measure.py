"""One cell: inputs, prepare, check, time, check again."""

import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from narrowbench.harness.adapters import Adapter, Prepared
from narrowbench.harness.base.inputs import digest
from narrowbench.harness.judges import WrongResultError, accuracy
from narrowbench.harness.measuring.bench import Bench
from narrowbench.harness.measuring.check import check, judge
from narrowbench.harness.operations import OPERATIONS
from narrowbench.harness.operations.problem import Problem
from narrowbench.harness.records.cells import UnsupportedError
from narrowbench.harness.records.results import Measurement

_POOL_BYTES = 3 << 30


class Measurer:
    """Measures cells in turn. Neighbours on the same case share inputs and references."""

    def __init__(
        self, bench: Bench, announce: Callable[[Measurement], None], *, lift_gates: bool = False
    ) -> None:
        self._bench = bench
        self._lift_gates = lift_gates
        self._announce = announce
        self._shared: tuple[Any, Problem, str] | None = None

    def measure(self, row: Measurement, adapter: Adapter) -> Measurement:
        """Fill in `row`. Whatever the kernel does, short of ending the process, gives a status."""
        start = time.perf_counter()
        row = self._outcome(row, adapter)
        return replace(row, wall_s=round(time.perf_counter() - start, 4))

    def _outcome(self, row: Measurement, adapter: Adapter) -> Measurement:
        try:
            row = replace(row, op_revision=OPERATIONS[row.op].revision)
            gates = adapter.needs.admit(
                row.case, self._bench.capability, lift_gates=self._lift_gates
            )
            row = replace(row, notes=gates)
            problem, input_digest = self._problem(row)
            row = _with_problem(row, problem, input_digest)
            self._announce(row)
            kernel = adapter.prepare(problem.inputs)
            row = replace(
                row, library=kernel.library, tuned=kernel.tuned, notes=row.notes + _notes(kernel)
            )
            return self._check_and_time(row, adapter, kernel, problem)
        except UnsupportedError as refusal:
            return replace(row, status="unsupported", reason=str(refusal))
        except WrongResultError as fault:
            row = replace(_with_errors(row, fault.found), status="wrong", reason=str(fault))
        except Exception as error:
            traceback.print_exc()
            row = replace(row, status="error", reason=f"{type(error).__name__}: {error}")
        # A faulty kernel may have written anywhere, and must not get the next one blamed.
        self._shared = None
        return row

    def _problem(self, row: Measurement) -> tuple[Problem, str]:
        key = row.op, row.case
        if self._shared is None or self._shared[0] != key:
            self._shared = None
            _trim_memory_pool(self._bench.device)
            problem = OPERATIONS[row.op].build(row.case, self._bench.device)
            self._shared = key, problem, digest(*problem.operands)
        return self._shared[1:]

    def _check_and_time(
        self, row: Measurement, adapter: Adapter, kernel: Prepared, problem: Problem
    ) -> Measurement:
        row = _with_accuracy(row, *check(kernel, problem, "before timing"), problem)
        if problem.probe:
            check(adapter.prepare(problem.probe.inputs), problem.probe, "with uneven scales")

        timing = self._bench.timer(kernel.run)

        judge(kernel.decode(timing.last_result), problem.judge, "in the last timed call")
        check(kernel, problem, "after timing")
        if digest(*problem.operands) != row.input_digest:
            raise WrongResultError("the kernel changed its inputs")
        return replace(
            row,
            status="ok",
            samples_us=timing.samples_us,
            host_us=timing.host_us,
            kernels=timing.kernels,
            clocks_before=timing.clocks_before,
            clocks_after=timing.clocks_after,
            rest_s=timing.rest_s,
            joules=timing.joules,
            notes=row.notes + timing.notes,
        )


def _trim_memory_pool(device: torch.device) -> None:
    """Allocating afresh is slow, but so is poisoning a large pool before every checked call."""
    if device.type == "cuda" and torch.cuda.memory_reserved() > _POOL_BYTES:
        torch.cuda.empty_cache()


def _notes(kernel: Prepared) -> list[str]:
    untuned = ["no tuned configuration for this GPU and shape"] if kernel.tuned is False else []
    return [*kernel.notes, *untuned]


def _with_problem(row: Measurement, problem: Problem, input_digest: str) -> Measurement:
    return replace(
        row,
        input_digest=input_digest,
        flops=problem.flops,
        bytes_moved=problem.bytes_moved,
        math_dtype=problem.math_dtype,
        format_error=problem.format_error,
    )


def _with_errors(row: Measurement, found: accuracy.Errors | None) -> Measurement:
    if found is None:
        return row
    return replace(
        row, kernel_error=found.whole, worst_row_error=found.row, worst_element_error=found.element
    )


def _with_accuracy(
    row: Measurement, output: Any, found: accuracy.Errors, problem: Problem
) -> Measurement:
    row = _with_errors(row, found)
    if problem.products is None:
        return row
    reference, unquantized = problem.products
    return replace(
        row,
        calc_diff=accuracy.calc_diff(output, unquantized),
        residual_sketch=accuracy.residual_sketch(output, reference),
    )
