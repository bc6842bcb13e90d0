"""The other side of speed.py. It runs in vLLM's environment, on the cells of a stored plan."""

import json
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_WARM_UP_CALLS, _TIMED_CALLS = 100, 10_000
# nvbench can take 15 s for a cell, so it gets one of each kernel, and of each M.
_FOR_NVBENCH = ["vllm/deepgemm 64x7168x2048", "vllm/cutlass 128x7168x16384"]
_FOR_NVBENCH += ["vllm/triton 4096x7168x2048"]

Call = Callable[[], Any]


def main(stage: str, plan: str, cache: str, answer: str) -> None:
    start = time.perf_counter()
    sys.path[0] = stage
    from narrowbench.harness.worker import toolchain

    toolchain.configure(Path(cache))
    calls = _compiled(json.loads(Path(plan).read_text())["plan"])
    ready_s = time.perf_counter() - start
    loop_us = {name: _loop(call) for name, call in calls.items()}
    loop_s = time.perf_counter() - start - ready_s
    figures = {"ready_s": ready_s, "loop_s": loop_s, "loop_us": loop_us}
    if find_spec("cuda.bench"):
        figures["nvbench_s"] = _nvbench({name: calls[name] for name in _FOR_NVBENCH})
    Path(answer).write_text(json.dumps(figures, indent=1))


def _compiled(plan: list[dict[str, Any]]) -> dict[str, Call]:
    import torch

    from narrowbench.harness.adapters import load
    from narrowbench.harness.operations import OPERATIONS
    from narrowbench.harness.records.cases import parts_of

    calls, inputs = {}, {}
    for cell in (cell for cell in plan if cell["role"] == "contender"):
        shape = parts_of(cell["op"], cell["case"]).shape
        if shape not in inputs:
            inputs[shape] = OPERATIONS[cell["op"]].build(cell["case"], torch.device("cuda")).inputs
        adapter = load(f"harness.adapters.{cell['impl'].replace('/', '.gemm:')}")
        call = calls[f"{cell['impl']} {shape}"] = adapter.prepare(inputs[shape]).run
        call()
    torch.cuda.synchronize()
    return calls


def _loop(call: Call) -> float:
    import torch

    for count in (_WARM_UP_CALLS, _TIMED_CALLS):
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / _TIMED_CALLS * 1e6


def _nvbench(calls: dict[str, Call]) -> dict[str, float]:
    """Give the seconds that each cell took, with every setting at its default."""
    import torch
    from cuda import bench

    seconds = {}

    def measure(state: Any) -> None:
        name = state.get_string("cell")
        with torch.cuda.stream(torch.cuda.ExternalStream(state.get_stream().addressof())):
            start = time.perf_counter()
            state.exec(lambda launch: calls[name]() is None)
            seconds[name] = time.perf_counter() - start

    bench.register(measure).add_string_axis("cell", list(calls))
    bench.run_all_benchmarks(["nvbench"])
    return seconds


if __name__ == "__main__":
    main(*sys.argv[1:])
