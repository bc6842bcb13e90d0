"""A right kernel. The stub worker gives one of this name noisy times."""

import narrowbench


@narrowbench.kernel("fp8-quant", "mine/jittery")
def jittery(x):
    def run():
        result = narrowbench.quantize(x, "fp8-block")
        return result.data, result.scales.T.contiguous().T

    return run
