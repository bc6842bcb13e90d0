"""FlashInfer's matrix products."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from narrowbench.harness.adapters import (
    BLACKWELL,
    DESKTOP_BLACKWELL,
    HOPPER,
    Needs,
    Prepared,
    version_of,
)
from narrowbench.harness.adapters.common import layouts
from narrowbench.harness.adapters.flashinfer import releases as release
from narrowbench.harness.formats.nvfp4 import Nvfp4Tensor
from narrowbench.harness.operations.fp8_gemm import Fp8GemmInputs
from narrowbench.harness.operations.nvfp4_gemm import Nvfp4GemmInputs

_FP4_GEMM = Needs(min_capability=BLACKWELL, multiples={"n": 32, "k": 32})
_DATA_CENTRE_FP4_GEMM = replace(_FP4_GEMM, max_capability=(10, 3))
_EPILOGUE_ROWS = 128
_ROWS_FOR_TWO_SMS = 256


@Needs(min_capability=HOPPER, max_capability=HOPPER, multiples={"n": 64, "k": 128})
def blockscale_sm90(inputs: Fp8GemmInputs) -> Prepared:
    from flashinfer.gemm import fp8_blockscale_gemm_sm90

    # The kernel assumes this layout and does not look at the strides.
    a, a_scales, b = inputs.a.data, layouts.tma_aligned(inputs.a.scales), inputs.b
    return Prepared(
        lambda: fp8_blockscale_gemm_sm90(a, b.data, a_scales, b.scales, out_dtype=torch.bfloat16),
        library=version_of("flashinfer"),
    )


@Needs(min_capability=BLACKWELL, multiples={"n": 128, "k": 128})
def groupwise(inputs: Fp8GemmInputs) -> Prepared:
    """Prepare the groupwise GEMM as SGLang calls it, with each K block's scales side by side."""
    a_scales, b_scales = (x.scales.T.contiguous() for x in (inputs.a, inputs.b))
    kernel = _groupwise(inputs, a_scales, b_scales, "cutlass", scale_major_mode="MN")
    has_pairs = torch.cuda.get_device_capability() < DESKTOP_BLACKWELL
    if has_pairs and len(inputs.a.data) >= _ROWS_FOR_TWO_SMS:
        note = "uses one SM for each tile, as SGLang does; FlashInfer advises two for this M"
        return replace(kernel, notes=(note,))
    return kernel


@Needs(min_capability=BLACKWELL, max_capability=(10, 3), multiples={"n": 128, "k": 256})
def groupwise_trtllm(inputs: Fp8GemmInputs) -> Prepared:
    """Prepare the TensorRT-LLM groupwise GEMM, which vLLM and SGLang choose on these GPUs."""
    release.provide_cubins()
    return _groupwise(inputs, layouts.column_major(inputs.a.scales), inputs.b.scales.T, "trtllm")


def _groupwise(
    inputs: Fp8GemmInputs, a_scales: Tensor, b_scales: Tensor, backend: str, **options: str
) -> Prepared:
    from flashinfer.gemm import gemm_fp8_nt_groupwise as gemm

    release.require_backend(gemm, backend)
    operands = inputs.a.data, inputs.b.data, a_scales, b_scales
    run = partial(gemm, *operands, out_dtype=torch.bfloat16, backend=backend, **options)
    return Prepared(run, library=version_of("flashinfer"))


@_FP4_GEMM
def cutlass_nvfp4(inputs: Nvfp4GemmInputs) -> Prepared:
    return _mm_fp4(inputs, "cutlass")


@_FP4_GEMM
def cudnn_nvfp4(inputs: Nvfp4GemmInputs) -> Prepared:
    return _mm_fp4(inputs, "cudnn")


@_DATA_CENTRE_FP4_GEMM
def cute_dsl_nvfp4(inputs: Nvfp4GemmInputs) -> Prepared:
    return _mm_fp4(inputs, "cute-dsl")


@replace(_FP4_GEMM, min_capability=DESKTOP_BLACKWELL)
def b12x_nvfp4(inputs: Nvfp4GemmInputs) -> Prepared:
    return _mm_fp4(inputs, "b12x")


@replace(_DATA_CENTRE_FP4_GEMM, multiples={"n": 128, "k": 64}, values={"dtype": ["bf16"]})
def trtllm_nvfp4(inputs: Nvfp4GemmInputs) -> Prepared:
    release.provide_cubins()
    return _mm_fp4(replace(inputs, b=_shuffled(inputs.b)), "trtllm")


def _shuffled(b: Nvfp4Tensor) -> Nvfp4Tensor:
    """Put B's rows in the order of the epilogue of TensorRT-LLM's kernels, as those expect."""
    from flashinfer.utils import get_shuffle_matrix_a_row_indices

    order = get_shuffle_matrix_a_row_indices(b.data, _EPILOGUE_ROWS).to(b.data.device)
    scales = b.scales.view(torch.uint8)[order].view(b.scales.dtype)
    return replace(b, data=b.data[order], scales=scales)


def _mm_fp4(inputs: Nvfp4GemmInputs, backend: str) -> Prepared:
    """Prepare `mm_fp4` with a named backend: "auto" depends on the CUDA and cuDNN versions."""
    import flashinfer

    release.require_backend(flashinfer.mm_fp4, backend)
    a, b = inputs.a, inputs.b
    # vLLM passes bytes to these two backends alone.
    dtype = torch.uint8 if backend in ("cutlass", "cudnn") else torch.float8_e4m3fn
    a_scales, b_scales = (layouts.swizzled_scales(x).view(dtype) for x in (a, b))
    arguments = a.data, b.data.T, a_scales, b_scales.T, inputs.alpha(), inputs.dtype
    run = partial(flashinfer.mm_fp4, *arguments, backend=backend)
    # As in the servers, the tactic is chosen by timing, before the first real call.
    with flashinfer.autotune():
        run()
    return Prepared(run, library=version_of("flashinfer"))
