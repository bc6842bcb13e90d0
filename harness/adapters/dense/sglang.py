"""SGLang's W8A8 and INT4 products, and its fused casts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from narrowbench.harness.adapters import HOPPER, Needs, Prepared, engines, version_of
from narrowbench.harness.adapters.engines import checkpoints
from narrowbench.harness.adapters.engines import sglang as engine
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.operations.fused_casts import NormInputs
from narrowbench.harness.operations.weight_gemms import Int4Inputs, W8A8Inputs
from narrowbench.harness.records.cells import UnmetNeedError

SLOW_IMPORTS = ("sglang.srt.layers.linear",)
_WRITES_FP8 = Needs(min_capability=(8, 9))


@Needs(min_capability=(8, 9), multiples={"n": 16, "k": 16})
def cutlass(inputs: W8A8Inputs) -> Prepared:
    """The server spreads a whole matrix's scale over its rows, and calls the same kernel."""
    engine.require_release()
    from sgl_kernel import int8_scaled_mm
    from sglang.kernels.ops.gemm import fp8_scaled_mm

    a, b, is_int8 = inputs.a, inputs.b, inputs.b.format == "int8-channel"
    if is_int8 and torch.cuda.get_device_capability() > HOPPER:
        raise UnmetNeedError("needs compute capability 9.0 or earlier for INT8")
    scales = [x.scales.expand(len(x.data), 1).contiguous() for x in (a, b) if x.scales is not None]
    gemm = int8_scaled_mm if is_int8 else fp8_scaled_mm
    run = partial(gemm, a.data, b.data.T, *scales, torch.bfloat16)
    return Prepared(run, library=version_of("sglang"))


@Needs(min_capability=(8, 0), multiples={"n": 64, "k": 128})
def marlin(inputs: Int4Inputs) -> Prepared:
    with engine.started(inputs.a):
        from sglang.srt.layers.linear import ReplicatedLinear

        config = engine.quantization(checkpoints.quantization_config(inputs.b))
        sizes, prefix = (inputs.a.shape[1], len(inputs.b.data)), engines.unique_prefix()
        with engines.refusals():
            layer = ReplicatedLinear(*sizes, bias=False, quant_config=config, prefix=prefix)
        checkpoints.load_int4(layer, inputs.b)
        layer.quant_method.process_weights_after_loading(layer)
    return Prepared(
        partial(layer.quant_method.apply, layer, inputs.a), library=version_of("sglang")
    )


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
    engine.require_release()
    return _cast(lambda: x, fuse_silu_and_mul=True)


@_WRITES_FP8
def silu_unfused(x: Tensor) -> Prepared:
    engine.require_release()
    from sglang.srt.layers.activation import silu_and_mul

    return _cast(partial(silu_and_mul, x))


@_WRITES_FP8
def norm_unfused(inputs: NormInputs) -> Prepared:
    engine.require_release()
    from sgl_kernel import rmsnorm

    return _cast(partial(rmsnorm, inputs.x, inputs.weight, inputs.epsilon))
