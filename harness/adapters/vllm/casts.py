"""vLLM's casts to FP8 and NVFP4, alone and fused with the step before."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.adapters import (
    BLACKWELL,
    Needs,
    Prepared,
    version_of,
)
from narrowbench.harness.adapters.common import layouts
from narrowbench.harness.adapters.vllm import releases as release
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.operations.casts import Nvfp4Inputs
from narrowbench.harness.operations.fused_casts import NormInputs

SLOW_IMPORTS = ("vllm._custom_ops", "vllm.model_executor.layers.quantization.utils.fp8_utils")
_FP8, _WRITES_FP8 = torch.float8_e4m3fn, Needs(min_capability=(8, 9))


@Needs(min_capability=(8, 9))
def fp8_quant(x: Tensor) -> Prepared:
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    release.require_kernels()
    # Left unset, use_ue8m0 turns itself on wherever DeepGEMM is usable.
    options = {"column_major_scales": True, "tma_aligned_scales": True, "use_ue8m0": False}
    run = partial(fp8_utils.per_token_group_quant_fp8, x, 128, **options)
    return Prepared(run, lambda raw: Cast(*raw), version_of("vllm"))


@Needs(min_capability=BLACKWELL)
def nvfp4_quant(inputs: Nvfp4Inputs) -> Prepared:
    from vllm import _custom_ops as ops

    release.require_kernels(specific=True)
    run = partial(ops.scaled_fp4_quant, inputs.x, inputs.global_scale, is_sf_swizzled_layout=True)
    return Prepared(run, layouts.from_swizzled, version_of("vllm"))


def _cast(run: Callable[[], Any]) -> Prepared:
    return Prepared(run, lambda raw: Cast(*raw), version_of("vllm"))


def _unfused(first: Callable[[], Tensor]) -> Prepared:
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    options = {"column_major_scales": True, "tma_aligned_scales": True, "use_ue8m0": False}
    return _cast(lambda: fp8_utils.per_token_group_quant_fp8(first(), 128, **options))


@_WRITES_FP8
def silu_fused(x: Tensor) -> Prepared:
    from vllm import _custom_ops as ops

    run = partial(ops.silu_and_mul_per_block_quant, x, 128, _FP8, is_scale_transposed=True)
    return _cast(run)


@Needs(min_capability=(8, 9), multiples={"m": 128})
def silu_triton(x: Tensor) -> Prepared:
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    return _cast(partial(fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor, x, use_ue8m0=False))


@_WRITES_FP8
def silu_unfused(x: Tensor) -> Prepared:
    def activated() -> Tensor:
        out = x.new_empty(len(x), x.shape[1] // 2)
        torch.ops._C.silu_and_mul(out, x)
        return out

    return _unfused(activated)


@_WRITES_FP8
def norm_fused(inputs: NormInputs) -> Prepared:
    from vllm import _custom_ops as ops

    arguments = inputs.x, inputs.weight, inputs.epsilon, _FP8, [1, 128]
    run = partial(
        ops.rms_norm_per_block_quant, *arguments, is_scale_transposed=True, tma_alignment=4
    )
    return _cast(run)


@_WRITES_FP8
def norm_unfused(inputs: NormInputs) -> Prepared:
    from vllm import _custom_ops as ops

    def normalized() -> Tensor:
        out = inputs.x.new_empty(inputs.x.shape)
        ops.rms_norm(out, inputs.x, inputs.weight, inputs.epsilon)
        return out

    return _unfused(normalized)
