"""vLLM's W8A8 product, and its fused casts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.adapters import HOPPER, Needs, Prepared, version_of
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.operations.fused_casts import NormInputs
from narrowbench.harness.operations.weight_gemms import W8A8Inputs
from narrowbench.harness.records.cells import UnmetNeedError

SLOW_IMPORTS = ("vllm._custom_ops", "vllm.model_executor.layers.linear")
_FP8, _WRITES_FP8 = torch.float8_e4m3fn, Needs(min_capability=(8, 9))


# Other values of N and K are diverted to a Triton kernel, which must not pass for CUTLASS.
@Needs(min_capability=(8, 9), multiples={"n": 16, "k": 16})
def cutlass(inputs: W8A8Inputs) -> Prepared:
    from vllm import _custom_ops as ops

    a, b = inputs.a, inputs.b
    assert b.scales is not None
    if b.format == "int8-channel" and torch.cuda.get_device_capability() > HOPPER:
        raise UnmetNeedError("needs compute capability 9.0 or earlier for INT8")
    run = partial(ops.cutlass_scaled_mm, a.data, b.data.T, a.scales, b.scales.T, torch.bfloat16)
    return Prepared(run, library=version_of("vllm"))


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
