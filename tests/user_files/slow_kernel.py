"""A user's kernel that is slow enough to be interrupted, and can be held or watched."""

import os
import time
from pathlib import Path

import narrowbench


def dawdle(m):
    if log := os.environ.get("TEST_KERNEL_LOG"):
        with Path(log).open("a") as file:
            print(os.environ["CUDA_VISIBLE_DEVICES"], os.getpid(), m, time.time(), file=file)
    # While that file exists, a worker gets no further than the shapes before this M.
    hold = Path(os.environ.get("TEST_KERNEL_HOLD", "/absent"))
    while m >= 3 and hold.exists():
        time.sleep(0.05)
    time.sleep(0.1)


@narrowbench.kernel("fp8-quant", "slow/first")
def first(x):
    if x.shape[1] == 128:  # The timed shapes, and not the probes'.
        dawdle(len(x))

    def run():
        result = narrowbench.quantize(x, "fp8-block")
        return result.data, result.scales.T.contiguous().T

    return run


@narrowbench.kernel("fp8-quant", "slow/second")
def second(x):
    return first(x)
