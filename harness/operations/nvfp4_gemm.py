"""Products with NVFP4 weights. The output has the dtype of the unquantised inputs."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from narrowbench.harness.formats.elements import E2M1
from narrowbench.harness.formats.nvfp4 import BLOCK_SIZE, Nvfp4Tensor, quantize_nvfp4
from narrowbench.harness.judges.dense import ROUNDING
from narrowbench.harness.operations.draws import normal_like
from narrowbench.harness.operations.gemm import matrices, shape_of
from narrowbench.harness.operations.problem import Problem
from narrowbench.harness.operations.product import Product
from narrowbench.harness.operations.product_probes import OperandRange, ProductProbes, wide_side
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import require_multiples

# With a global scale of 8, a block whose amax is 0.75 x 2^e has the scale 2^e.
_SIDE = OperandRange((1, BLOCK_SIZE), -6, 8, unit=0.75, binades=5, has_subnormal_scales=True)


@dataclass(frozen=True)
class Nvfp4GemmInputs:
    a: Nvfp4Tensor
    b: Nvfp4Tensor
    dtype: torch.dtype

    def alpha(self) -> Tensor:
        """Give the factor that undoes both global scales."""
        return (1 / (self.a.global_scale * self.b.global_scale)).reshape(1)


@dataclass(frozen=True)
class W4A16Inputs:
    a: Tensor
    b: Nvfp4Tensor


def nvfp4_gemm(case: Case, device: torch.device) -> Problem:
    require_multiples(case, {"k": BLOCK_SIZE})
    originals = matrices(case, device)
    dtype = originals[0].dtype
    hard = ProductProbes(
        shape_of(case), _SIDE, _SIDE, lambda a, b: _w4a4(_exactly(a), _exactly(b), dtype), dtype
    )
    a, b = map(quantize_nvfp4, originals)
    return _w4a4(a, b, dtype).problem(originals, hard.probes())


def w4a16_gemm(case: Case, device: torch.device) -> Problem:
    require_multiples(case, {"k": BLOCK_SIZE})
    a, weight = originals = matrices(case, device)
    hard = ProductProbes(
        shape_of(case),
        wide_side(a.dtype, BLOCK_SIZE),
        _SIDE,
        lambda left, right: _w4a16(left.to(a.dtype), _exactly(right)),
        a.dtype,
    )
    return _w4a16(a, quantize_nvfp4(weight)).problem(originals, hard.probes())


def _w4a4(a: Nvfp4Tensor, b: Nvfp4Tensor, dtype: torch.dtype) -> Product:
    return Product(
        inputs=Nvfp4GemmInputs(a, b, dtype),
        operands=(*_tensors(a), *_tensors(b)),
        # Every byte is two valid codes.
        draw=lambda generator: torch.empty_like(a.data).random_(generator=generator),
        decode_a=lambda values: replace(a, data=values).dequantize(),
        a_scales=a.scales,
        decode_b=b.dequantize,
        math_dtype="fp4",
        dtype=dtype,
        weight_bits=4,
    )


def _w4a16(a: Tensor, b: Nvfp4Tensor) -> Product:
    return Product(
        inputs=W4A16Inputs(a, b),
        operands=(a, *_tensors(b)),
        draw=partial(normal_like, a),
        decode_b=b.dequantize,
        math_dtype="bf16",
        dtype=a.dtype,
        # These kernels work in A's type, so the global scale may be rounded as the output is.
        tolerance=ROUNDING[a.dtype].times(2),
        weight_bits=4,
    )


def _exactly(x: Tensor) -> Nvfp4Tensor:
    return quantize_nvfp4(x, global_scale=E2M1.largest / _SIDE.unit)


def _tensors(x: Nvfp4Tensor) -> tuple[Tensor, ...]:
    return x.data, x.scales, x.global_scale
