"""Print, for each tile of our NVFP4 GEMM, what its loop does on Hopper. It needs no GPU."""

import json
import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from narrowbench.harness.kernels import gemm

TYPES = {"a": "*i32", "a_scales": "*u8", "b": "*i32", "b_scales": "*u8", "out": "*bf16"}
TYPES |= {"alpha": "fp32", "m": "i32", "n": "i32"}


def loop_of(rows, warps):
    fixed = {"words": 1792, "rows": rows, "warps": warps}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(5)}
    source = ASTSource(gemm._multiply, TYPES | dict.fromkeys(fixed, "constexpr"), fixed, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})
    # From a label to the branch back to it.
    return re.search(r"^(\$L__BB\w+):.*bra(\.uni)?\s+\1;", kernel.asm["ptx"], re.M | re.S)[0]


if __name__ == "__main__":
    loops = [loop_of(rows, warps[0]) for rows, warps in gemm.WARPS.items()]
    counts = [{name: loop.count(name) for name in ("mma.", ".shared", "shfl.")} for loop in loops]
    print(json.dumps({"triton": triton.__version__, "loops": counts}))
