"""Products with NVFP4 weights. The output has the dtype of the unquantised inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from narrowbench.harness.formats.nvfp4 import BLOCK_SIZE, Nvfp4Tensor, quantize_nvfp4
from narrowbench.harness.judges.dense import ROUNDING
from narrowbench.harness.operations.gemm import gemm_problem, matrices
from narrowbench.harness.operations.problem import Problem
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import require_multiples


@dataclass(frozen=True)
class Nvfp4GemmInputs:
    a: Nvfp4Tensor
    b: Nvfp4Tensor
    dtype: torch.dtype

    def alpha(self) -> Tensor:
        """The factor that undoes both global scales."""
        return (1 / (self.a.global_scale * self.b.global_scale)).reshape(1)


@dataclass(frozen=True)
class W4A16Inputs:
    a: Tensor
    b: Nvfp4Tensor


def nvfp4_gemm(case: Case, device: torch.device) -> Problem:
    require_multiples(case, {"k": BLOCK_SIZE})
    originals = matrices(case, device)
    a, b = map(quantize_nvfp4, originals)
    dtype = originals[0].dtype
    return gemm_problem(
        Nvfp4GemmInputs(a, b, dtype),
        (*_tensors(a), *_tensors(b)),
        (a.dequantize(), b.dequantize()),
        "fp4",
        originals=originals,
        dtype=dtype,
    )


def w4a16_gemm(case: Case, device: torch.device) -> Problem:
    require_multiples(case, {"k": BLOCK_SIZE})
    a, weight = matrices(case, device)
    b = quantize_nvfp4(weight)
    return gemm_problem(
        W4A16Inputs(a, b),
        (a, *_tensors(b)),
        (a, b.dequantize()),
        "bf16",
        originals=(a, weight),
        dtype=a.dtype,
        # These kernels work in A's type, so the global scale may be rounded as the output is.
        tolerance=ROUNDING[a.dtype].times(2),
    )


def _tensors(x: Nvfp4Tensor) -> tuple[Tensor, ...]:
    return x.data, x.scales, x.global_scale
