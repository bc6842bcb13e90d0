"""Stands in for an interpreter. Its worker makes the GPU spin for a while after each call."""

import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

# The time of a kernel that spins for no cycles, on an H100.
_EMPTY_KERNEL_US = 0.9
_SPIN = tl.constexpr("""{
.reg .pred p; .reg .u32 start;
mov.u32 start, %clock;
again: mov.u32 $0, %clock; sub.u32 $0, $0, start; setp.lt.u32 p, $0, $1; @p bra again;
}""")


@triton.jit(do_not_specialize=["cycles"])
def _delay(cycles: int) -> None:
    tl.inline_asm_elementwise(_SPIN, "=&r,r", [cycles], tl.int32, False, 1)


def _delay_every_call(fraction: float, times_us: dict[str, float]) -> None:
    from narrowbench.harness.measuring.measure import Measurer

    measure = Measurer.measure

    def delayed(measurer: Any, row: Any, adapter: Any, **options: Any) -> Any:
        time_us = times_us.get(f"{row.op} {row.impl} {row.parts.label}")
        if time_us is None:
            return measure(measurer, row, adapter, **options)
        cycles = round(fraction * (time_us + _EMPTY_KERNEL_US) * measurer._bench.gpu.max_sm_mhz)

        def prepare(inputs: Any) -> Any:
            kernel = adapter.prepare(inputs)
            return replace(kernel, run=lambda: (kernel.run(), _delay[1,](cycles, num_warps=1))[0])

        return measure(measurer, row, replace(adapter, prepare=prepare), **options)

    Measurer.measure = delayed


if __name__ == "__main__":
    plan, sys.argv = json.loads(Path(sys.argv[1]).read_text()), sys.argv[2:]
    sys.path[0] = sys.argv[0]
    if "--fingerprint" not in sys.argv:
        _delay_every_call(**plan)
    runpy.run_path(sys.argv[0], run_name="__main__")
