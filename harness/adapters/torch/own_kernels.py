"""narrowbench's own Triton kernels."""

from functools import partial

from torch import Tensor

from narrowbench.harness.adapters import Needs, Prepared, version_of
from narrowbench.harness.adapters.common import layouts
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.kernels import fp8, gemm, mx, nvfp4, rht
from narrowbench.harness.kernels.launch import MAX_SIDE
from narrowbench.harness.operations.casts import MxInputs, Nvfp4Inputs, RhtInputs
from narrowbench.harness.operations.nvfp4_gemm import Nvfp4GemmInputs
from narrowbench.harness.records.cells import UnmetNeedError

_AMPERE = (8, 0)


def _fitting(x: Tensor) -> Tensor:
    if max(x.shape) > MAX_SIDE:
        raise UnmetNeedError(f"needs M and K to be at most {MAX_SIDE}")
    return x


@Needs(min_capability=_AMPERE)
def fp8_quant(x: Tensor) -> Prepared:
    return Prepared(
        partial(fp8.cast_fp8, _fitting(x)), lambda raw: Cast(*raw), version_of("triton")
    )


@Needs(min_capability=_AMPERE, values={"block_size": [mx.BLOCK_SIZE]})
def mx_cast(inputs: MxInputs) -> Prepared:
    mode = inputs.mode
    run = partial(
        mx.cast_mx, _fitting(inputs.x), str(mode.format), scaling=str(mode.scaling), dims=mode.dims
    )
    return Prepared(run, layouts.mx_casts, version_of("triton"))


@Needs(min_capability=_AMPERE)
def nvfp4_quant(inputs: Nvfp4Inputs) -> Prepared:
    run = partial(nvfp4.cast_nvfp4, _fitting(inputs.x), inputs.global_scale)
    return Prepared(run, layouts.from_swizzled, version_of("triton"))


@Needs(min_capability=_AMPERE)
def nvfp4_rht(inputs: RhtInputs) -> Prepared:
    run = partial(rht.cast_nvfp4_rht, _fitting(inputs.x), seed=0 if inputs.stochastic else None)
    return Prepared(run, layouts.rht_casts, version_of("triton"))


@Needs(min_capability=_AMPERE)
def nvfp4_gemm(inputs: Nvfp4GemmInputs) -> Prepared:
    a, b, alpha = inputs.a, inputs.b, inputs.alpha().item()
    how = "as it multiplies" if len(a.data) <= gemm.FUSED_ROWS else "for cuBLAS"
    operands = a.data, layouts.swizzled_scales(a), b.data, layouts.swizzled_scales(b)
    return Prepared(
        partial(gemm.gemm_nvfp4, *operands, alpha, dtype=inputs.dtype),
        library=version_of("triton"),
        notes=(f"emulated: decodes both operands to 16 bits {how}, inside the timed call",),
    )
