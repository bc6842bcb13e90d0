"""Give a profiler one call of a checked kernel, and nothing else."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from narrowbench.harness import adapters
from narrowbench.harness.checking.trials import quick_check
from narrowbench.harness.judges import WrongResultError
from narrowbench.harness.measuring.bench import Bench, open_bench
from narrowbench.harness.operations import OPERATIONS
from narrowbench.harness.records.cells import Cell, Device, UnsupportedError
from narrowbench.harness.records.job import Clause, adapter_key
from narrowbench.harness.records.text import message_of
from narrowbench.harness.timing import Call


def profile_cells(
    device: Device, cells: list[dict[str, Any]], addresses: dict[str, str], trace: str | None
) -> Iterator[Clause]:
    """Write a Chrome trace to `trace`. Without one, mark the calls for Nsight Compute."""
    bench = open_bench(device)
    for cell in (Cell(**fields) for fields in cells):
        adapter = adapters.load(addresses[adapter_key(cell.op, cell.impl)])
        try:
            adapter.needs.admit(cell.case, bench.capability, lift_gates=False)
            problem = OPERATIONS[cell.op].build(cell.case, bench.device)
            kernel = adapter.prepare(problem.inputs)
        except UnsupportedError as refusal:
            yield Clause(
                op=cell.op, impl=cell.impl, status="unsupported", details=[message_of(refusal)]
            )
            continue
        faults = []
        try:
            quick_check(kernel, problem)
        except WrongResultError as fault:
            # Its author may still want to look at it.
            faults.append(str(fault))
        capture_call(kernel.run, bench, trace)
        yield Clause(op=cell.op, impl=cell.impl, status="error" if faults else "ok", details=faults)


def capture_call(run: Call, bench: Bench, trace: str | None) -> None:
    bench.make_cold()
    if trace is None:
        with torch.cuda.profiler.profile():
            run()
            torch.cuda.synchronize()
        return
    on_gpu = [ProfilerActivity.CUDA] if bench.gpu else []
    # The first trace of a process pays for the profiler's start, and can lose its events.
    for _ in range(2):
        with profile(activities=[ProfilerActivity.CPU, *on_gpu], record_shapes=True) as profiler:
            run()
        bench.make_cold()
    profiler.export_chrome_trace(trace)
