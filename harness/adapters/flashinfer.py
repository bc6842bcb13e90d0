"""FlashInfer's kernels."""

import torch

from harness.adapters import Needs, Prepared, version_of
from harness.adapters.layouts import tma_aligned
from harness.operations.gemm import Fp8GemmInputs


@Needs(min_capability=(9, 0), max_capability=(9, 0), multiples={"n": 64, "k": 128})
def blockscale_sm90(inputs: Fp8GemmInputs) -> Prepared:
    from flashinfer.gemm import fp8_blockscale_gemm_sm90

    # The kernel assumes this layout and does not look at the strides.
    a, a_scales, b = inputs.a.data, tma_aligned(inputs.a.scales), inputs.b
    return Prepared(
        lambda: fp8_blockscale_gemm_sm90(a, b.data, a_scales, b.scales, out_dtype=torch.bfloat16),
        library=version_of("flashinfer"),
    )
