"""For ncu.py: kernels whose true length is known. It runs in the torch environment.

Each is traced, or with --ncu is marked once for Nsight Compute.
"""

import json
import statistics
import sys
from functools import partial

import triton
import triton.language as tl

from narrowbench.harness.measuring.bench import open_bench
from narrowbench.harness.worker.profiling import capture_call

_LENGTHS_US = (0, 10, 100, 1000)
# This counter is in nanoseconds, whatever the GPU's clock.
_WAIT = tl.constexpr("""{
.reg .pred p; .reg .u32 start;
mov.u32 start, %globaltimer_lo;
again: mov.u32 $0, %globaltimer_lo; sub.u32 $0, $0, start; setp.lt.u32 p, $0, $1; @p bra again;
}""")


@triton.jit(do_not_specialize=["nanoseconds"])
def _wait(nanoseconds: int) -> None:
    tl.inline_asm_elementwise(_WAIT, "=&r,r", [nanoseconds], tl.int32, False, 1)


def main(*, under_ncu: bool) -> None:
    bench, table = open_bench("cuda"), []
    for length_us in _LENGTHS_US:
        run = partial(_wait[1,], length_us * 1000, num_warps=1)
        run()
        if under_ncu:
            capture_call(run, bench, trace=None)
        else:
            trace_us = statistics.median(bench.timer(run).samples_us)
            table.append({"true_us": length_us, "trace_us": round(trace_us, 3)})
    print(json.dumps(table))


if __name__ == "__main__":
    main(under_ncu="--ncu" in sys.argv)
