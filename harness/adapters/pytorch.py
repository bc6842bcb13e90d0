"""cuBLAS and plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from harness.adapters import Needs, Prepared, version_of
from harness.adapters.layouts import column_major
from harness.operations.gemm import Fp8GemmInputs, Matrices


@Needs(min_capability=(9, 0), max_capability=(9, 0), multiples={"m": 4, "n": 16, "k": 16})
def cublas(inputs: Fp8GemmInputs) -> Prepared:
    a, a_scales, b = inputs.a.data, column_major(inputs.a.scales), inputs.b.data.T
    b_scales = functional.pad(inputs.b.scales, (0, -inputs.b.scales.shape[1] % 4)).T
    rows, blocks = functional.ScalingType.BlockWise1x128, functional.ScalingType.BlockWise128x128
    return Prepared(
        lambda: functional.scaled_mm(
            a, b, a_scales, rows, b_scales, blocks, output_dtype=torch.bfloat16
        ),
        library=version_of("torch"),
    )


@Needs()
def emulated(inputs: Fp8GemmInputs) -> Prepared:
    return Prepared(
        lambda: inputs.a.dequantize().bfloat16() @ inputs.b.dequantize().bfloat16().T,
        library=version_of("torch"),
        notes=("emulated: decodes both operands to BF16 inside the timed call",),
    )


@Needs()
def bf16(inputs: Matrices) -> Prepared:
    a, b = inputs.a, inputs.b.T
    return Prepared(lambda: a @ b, library=version_of("torch"))


@Needs(min_capability=(8, 9), multiples={"n": 16, "k": 16})
def fp8_unscaled(inputs: Matrices) -> Prepared:
    a, b, one = inputs.a, inputs.b.T, torch.ones((), device=inputs.a.device)
    return Prepared(
        lambda: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=True),
        library=version_of("torch"),
    )


@Needs()
def copy(source: Tensor) -> Prepared:
    target = torch.empty_like(source)
    return Prepared(lambda: target.copy_(source), library=version_of("torch"))
