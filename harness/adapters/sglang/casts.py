"""SGLang's casts to FP8 and NVFP4, alone and fused with the step before."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from narrowbench.harness.adapters import BLACKWELL, Needs, Prepared, version_of
from narrowbench.harness.adapters.common import layouts
from narrowbench.harness.adapters.sglang import releases as release
from narrowbench.harness.adapters.sglang import startup
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.operations.casts import Nvfp4Inputs
from narrowbench.harness.operations.fused_casts import NormInputs

SLOW_IMPORTS = ("sglang.srt.layers.quantization.fp8_utils",)
_WRITES_FP8 = Needs(min_capability=(8, 9))


@Needs(min_capability=(8, 9))
def fp8_quant(x: Tensor) -> Prepared:
    quantize = release.load("FP8 cast").sglang_per_token_group_quant_fp8
    run = partial(quantize, x, 128, column_major_scales=True, scale_tma_aligned=True)
    return Prepared(run, lambda raw: Cast(*raw), version_of("sglang"))


@Needs(min_capability=BLACKWELL)
def nvfp4_quant(inputs: Nvfp4Inputs) -> Prepared:
    run = partial(release.load("NVFP4 kernels").scaled_fp4_quant, inputs.x, inputs.global_scale)
    return layouts.with_undefined_padding(run, version_of("sglang"))


def _cast(first: Callable[[], Tensor], *, fuse_silu_and_mul: bool = False) -> Prepared:
    from sglang.kernels.ops.quantization.fp8_kernel import sglang_per_token_group_quant_fp8

    quantize = partial(
        sglang_per_token_group_quant_fp8,
        column_major_scales=True,
        scale_tma_aligned=True,
        fuse_silu_and_mul=fuse_silu_and_mul,
    )
    return Prepared(lambda: quantize(first(), 128), lambda raw: Cast(*raw), version_of("sglang"))


@_WRITES_FP8
def silu_fused(x: Tensor) -> Prepared:
    startup.require_release()
    return _cast(lambda: x, fuse_silu_and_mul=True)


@_WRITES_FP8
def silu_unfused(x: Tensor) -> Prepared:
    startup.require_release()
    from sglang.srt.layers.activation import silu_and_mul

    return _cast(partial(silu_and_mul, x))


@_WRITES_FP8
def norm_unfused(inputs: NormInputs) -> Prepared:
    startup.require_release()
    from sgl_kernel import rmsnorm

    return _cast(partial(rmsnorm, inputs.x, inputs.weight, inputs.epsilon))
