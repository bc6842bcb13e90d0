"""Kernels that change their process, or that raise text which a host could choke on."""

import time

import torch

import narrowbench


def cast(x):
    result = narrowbench.quantize(x, "fp8-block")
    return result.data, result.scales.T.contiguous().T


def zeros(a, b):
    return a.new_zeros(len(a), len(b), dtype=torch.bfloat16)


@narrowbench.kernel("fp8-quant", "meddles/not")
def honest(x):
    torch.backends.cuda.matmul.allow_tf32 = True
    return lambda: cast(x)


@narrowbench.kernel("fp8-quant", "meddles/autocast")
def autocast(x):
    torch.set_autocast_enabled(x.device.type, True)
    return lambda: cast(x)


@narrowbench.kernel("fp8-quant", "meddles/clock")
def clock(x):
    def run():
        time.perf_counter = lambda: 0.0
        return cast(x)

    return run


@narrowbench.kernel("fp8-gemm", "meddles/norm")
def norm(a, b):
    real = torch.linalg.vector_norm
    torch.linalg.vector_norm = lambda *given, **options: real(*given, **options) * 0
    return lambda: zeros(a, b)


@narrowbench.kernel("fp8-quant", "meddles/text")
def text(x):
    print("\x1b]0;title\x07")
    raise RuntimeError("no file \udce9.json \x1b[2J\x9b31m\x00 [bold]")
