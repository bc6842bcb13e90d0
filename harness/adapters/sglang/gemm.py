"""SGLang's matrix products, each called as its server calls it."""

from functools import partial

import torch
from torch import Tensor

from narrowbench.harness.adapters import (
    BLACKWELL,
    HOPPER,
    Needs,
    Prepared,
    require_8_bit_tensor_cores,
    version_of,
)
from narrowbench.harness.adapters.common import layouts, linear_layers
from narrowbench.harness.adapters.deepgemm import releases as deepgemm_release
from narrowbench.harness.adapters.sglang import releases as release
from narrowbench.harness.adapters.sglang import startup
from narrowbench.harness.operations.fp8_gemm import Fp8GemmInputs
from narrowbench.harness.operations.nvfp4_gemm import Nvfp4GemmInputs, W4A16Inputs
from narrowbench.harness.operations.weight_gemms import W8A8Inputs
from narrowbench.harness.records.cells import UnmetNeedError

SLOW_IMPORTS = ("sglang.srt.layers.quantization.fp8_utils",)


@Needs(min_capability=HOPPER, multiples={"n": 64, "k": 128})
def deepgemm(inputs: Fp8GemmInputs) -> Prepared:
    import deep_gemm

    deepgemm_release.require_kernel(deep_gemm)
    deep_gemm.set_pdl(True)
    scales = layouts.deepgemm_scales(inputs, deep_gemm.transform_sf_into_required_layout)
    a, b, out = (inputs.a.data, scales[0]), (inputs.b.data, scales[1]), inputs.empty_output()

    def run() -> Tensor:
        # SGLang leaves `compiled_dims` empty, so unlike vLLM it does not compile N and K in.
        deep_gemm.fp8_gemm_nt(a, b, out)
        return out

    return Prepared(run, library=version_of("deep_gemm"))


@Needs(min_capability=(8, 9))
def triton(inputs: Fp8GemmInputs) -> Prepared:
    fp8_kernel, a, b, (_, n, k) = release.load("FP8 GEMM"), inputs.a, inputs.b, inputs.shape
    return Prepared(
        lambda: fp8_kernel.w8a8_block_fp8_matmul_triton(
            a.data, b.data, a.scales, b.scales, [128, 128], output_dtype=torch.bfloat16
        ),
        library=version_of("sglang"),
        tuned=bool(fp8_kernel.get_w8a8_block_fp8_configs(n, k, 128, 128)),
    )


@Needs(min_capability=HOPPER, multiples={"n": 128, "k": 128})
def cutlass(inputs: Fp8GemmInputs) -> Prepared:
    module = release.cutlass_fp8()
    a, a_scales = inputs.a.data, layouts.column_major(inputs.a.scales)
    b, b_scales = inputs.b.data.T, inputs.b.scales.T
    return Prepared(
        lambda: module.fp8_blockwise_scaled_mm(a, b, a_scales, b_scales, torch.bfloat16),
        library=version_of(module.__name__.partition(".")[0]),
        notes=("pads M to a multiple of 4 inside the timed call",) if len(a) % 4 else (),
    )


@Needs(min_capability=BLACKWELL, multiples={"n": 32, "k": 32})
def cutlass_nvfp4(inputs: Nvfp4GemmInputs) -> Prepared:
    gemm = release.load("NVFP4 kernels").cutlass_scaled_fp4_mm
    run = partial(gemm, *layouts.cutlass_fp4_arguments(inputs))
    return Prepared(run, library=version_of("sglang"))


@Needs(min_capability=(8, 0), multiples={"n": 64, "k": 64})
def marlin(inputs: W4A16Inputs) -> Prepared:
    from sglang.srt.layers.quantization import marlin_utils_fp4

    if not linear_layers.fits_marlin(inputs):
        raise UnmetNeedError("needs N or K to be a multiple of 128")
    layer = linear_layers.marlin_layer(inputs)
    marlin_utils_fp4.prepare_nvfp4_layer_for_marlin(layer)
    run = partial(
        marlin_utils_fp4.apply_fp4_marlin_linear, *linear_layers.marlin_arguments(inputs, layer)
    )
    return Prepared(run, library=version_of("sglang"))


@Needs(min_capability=(8, 0), multiples={"n": 16, "k": 16})
def cutlass_w8a8(inputs: W8A8Inputs) -> Prepared:
    """Prepare the CUTLASS GEMM for 8-bit operands.

    The server spreads a whole matrix's scale over its rows, and calls the same kernel.
    """
    startup.require_release()
    from sgl_kernel import int8_scaled_mm
    from sglang.kernels.ops.gemm import fp8_scaled_mm

    a, b, is_int8 = inputs.a, inputs.b, inputs.b.format == "int8-channel"
    require_8_bit_tensor_cores(b.format)
    scales = [x.scales.expand(len(x.data), 1).contiguous() for x in (a, b) if x.scales is not None]
    gemm = int8_scaled_mm if is_int8 else fp8_scaled_mm
    run = partial(gemm, a.data, b.data.T, *scales, torch.bfloat16)
    return Prepared(run, library=version_of("sglang"))
