"""vLLM's matrix products, each called as a lone kernel."""

from functools import partial

import torch
from torch import Tensor

from narrowbench.harness.adapters import (
    BLACKWELL,
    DESKTOP_BLACKWELL,
    HOPPER,
    Needs,
    Prepared,
    release_of,
    require_8_bit_tensor_cores,
    version_of,
)
from narrowbench.harness.adapters.common import layouts, linear_layers
from narrowbench.harness.adapters.deepgemm import releases as deepgemm_release
from narrowbench.harness.adapters.vllm import releases as release
from narrowbench.harness.operations.fp8_gemm import Fp8GemmInputs
from narrowbench.harness.operations.nvfp4_gemm import Nvfp4GemmInputs, W4A16Inputs
from narrowbench.harness.operations.weight_gemms import W8A8Inputs

SLOW_IMPORTS = ("vllm._custom_ops", "vllm.model_executor.layers.quantization.utils.fp8_utils")


@Needs(min_capability=HOPPER, multiples={"n": 64, "k": 128})
def deepgemm(inputs: Fp8GemmInputs) -> Prepared:
    from vllm.utils import deep_gemm as wrapper

    # The wrapper prefers an installed DeepGEMM to the one that vLLM ships.
    module = wrapper._import_deep_gemm()
    if module is None:
        raise ImportError("vLLM could not import DeepGEMM; the log has the cause")
    deepgemm_release.require_kernel(module)
    a_scales, b_scales = layouts.deepgemm_scales(inputs, wrapper.transform_sf_into_required_layout)
    a, b = (inputs.a.data, a_scales), (inputs.b.data, b_scales)
    out, packed = inputs.empty_output(), layouts.is_blackwell()

    def run() -> Tensor:
        wrapper.fp8_gemm_nt(a, b, out, is_deep_gemm_e8m0_used=packed)
        return out

    return Prepared(run, library=version_of(module.__name__))


@Needs(min_capability=(8, 9))
def triton(inputs: Fp8GemmInputs) -> Prepared:
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    a, b, (_, n, k) = inputs.a, inputs.b, inputs.shape
    return Prepared(
        lambda: fp8_utils.w8a8_triton_block_scaled_mm(
            a.data, b.data, a.scales, b.scales, [128, 128], output_dtype=torch.bfloat16
        ),
        library=version_of("vllm"),
        tuned=bool(fp8_utils.get_w8a8_block_fp8_configs(n, k, 128, 128)),
    )


# Other values of N and K are diverted to a Triton kernel, which must not pass for CUTLASS.
@Needs(min_capability=HOPPER, multiples={"n": 16, "k": 16})
def cutlass(inputs: Fp8GemmInputs) -> Prepared:
    from vllm import _custom_ops as ops

    release.require_built(ops.cutlass_scaled_mm_supports_block_fp8)
    a, a_scales = inputs.a.data, layouts.column_major(inputs.a.scales)
    b, b_scales = inputs.b.data.T, inputs.b.scales.T
    return Prepared(
        lambda: ops.cutlass_scaled_mm(a, b, a_scales, b_scales, torch.bfloat16),
        library=version_of("vllm"),
    )


@Needs(min_capability=DESKTOP_BLACKWELL, multiples={"n": 128, "k": 128})
def b12x(inputs: Fp8GemmInputs) -> Prepared:
    gemm, a, b = release.b12x_gemms().mm_block_fp8, inputs.a, inputs.b
    run = partial(gemm, a.data, a.scales, b.data, b.scales, out_dtype=torch.bfloat16)
    return Prepared(run, library=version_of("flashinfer"))


@Needs(min_capability=BLACKWELL, multiples={"n": 32, "k": 32})
def cutlass_nvfp4(inputs: Nvfp4GemmInputs) -> Prepared:
    from vllm import _custom_ops as ops

    release.require_built(ops.cutlass_scaled_mm_supports_fp4)
    run = partial(ops.cutlass_scaled_fp4_mm, *layouts.cutlass_fp4_arguments(inputs))
    return Prepared(run, library=version_of("vllm"))


@Needs(min_capability=DESKTOP_BLACKWELL, multiples={"n": 32, "k": 32})
def b12x_nvfp4(inputs: Nvfp4GemmInputs) -> Prepared:
    gemm, a, b = release.b12x_gemms().mm_nvfp4, inputs.a, inputs.b
    operands = a.data, layouts.swizzled_scales(a), b.data, layouts.swizzled_scales(b)
    run = partial(gemm, *operands, inputs.alpha(), out_dtype=inputs.dtype)
    return Prepared(run, library=version_of("flashinfer"))


@Needs(min_capability=(8, 0))
def marlin(inputs: W4A16Inputs) -> Prepared:
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

    layer = linear_layers.marlin_layer(inputs)
    marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
    run = partial(
        marlin_utils_fp4.apply_fp4_marlin_linear, *linear_layers.marlin_arguments(inputs, layer)
    )
    notes = () if linear_layers.fits_marlin(inputs) else ("pads N or K inside the timed call",)
    return Prepared(
        run, library=version_of("vllm"), notes=notes, is_newer_ptx=release_of("vllm") >= (0, 35)
    )


# Other values of N and K are diverted to a Triton kernel, which must not pass for CUTLASS.
@Needs(min_capability=(8, 0), multiples={"n": 16, "k": 16})
def cutlass_w8a8(inputs: W8A8Inputs) -> Prepared:
    from vllm import _custom_ops as ops

    a, b = inputs.a, inputs.b
    assert b.scales is not None
    require_8_bit_tensor_cores(b.format)
    run = partial(ops.cutlass_scaled_mm, a.data, b.data.T, a.scales, b.scales.T, torch.bfloat16)
    return Prepared(run, library=version_of("vllm"))
