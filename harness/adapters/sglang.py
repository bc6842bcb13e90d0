"""SGLang's kernels, called as its server calls them."""

import importlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from narrowbench.harness.adapters import (
    BLACKWELL,
    HOPPER,
    Adapter,
    Needs,
    Prepared,
    engines,
    layers,
    layouts,
    version_of,
)
from narrowbench.harness.adapters.engines import sglang as engine
from narrowbench.harness.adapters.releases import deepgemm as deepgemm_release
from narrowbench.harness.adapters.releases import sglang as release
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.operations.casts import Nvfp4Inputs
from narrowbench.harness.operations.fp8_gemm import Fp8GemmInputs, Fp8LinearInputs
from narrowbench.harness.operations.nvfp4_gemm import Nvfp4GemmInputs, W4A16Inputs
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


# On later GPUs, the default is settled while a server reads its arguments.
@Needs(min_capability=(8, 9), max_capability=(10, 3), multiples={"k": 128})
def default(inputs: Fp8LinearInputs) -> Prepared:
    from sglang.srt.layers.quantization import fp8_utils

    return _linear(fp8_utils.dispatch_w8a8_block_fp8_linear(), inputs)


def _with_flag(flag: str, needs: Needs) -> Adapter:
    """The layer under --fp8-gemm-backend."""

    def prepare(inputs: Fp8LinearInputs) -> Prepared:
        with engine.started(inputs.a, fp8_gemm_runner_backend=flag):
            from sglang.srt.layers.quantization import fp8_utils

            try:
                linear = fp8_utils.dispatch_w8a8_block_fp8_linear()
            except RuntimeError as refusal:
                raise engines.refused(refusal) from refusal
            finally:
                # The flag would outlast this layer, and pass for the default in the next cell.
                fp8_utils.FP8_GEMM_RUNNER_BACKEND = None
        return _linear(linear, inputs)

    return needs(prepare)


linear_triton = _with_flag("triton", Needs(min_capability=(8, 9), multiples={"k": 128}))
# Other values of N are diverted to Triton.
linear_flashinfer_deepgemm = _with_flag(
    "flashinfer_deepgemm",
    Needs(min_capability=HOPPER, max_capability=HOPPER, multiples={"n": 64, "k": 128}),
)


def _linear(linear: Callable[..., Tensor], inputs: Fp8LinearInputs) -> Prepared:
    from sglang.srt.layers.quantization import fp8_utils

    layer = layers.fp8_layer(inputs)
    weight, scales, block = layer.weight, layer.weight_scale_inv, layer.weight_block_size
    uses_deepgemm = linear is fp8_utils.deepgemm_w8a8_block_fp8_linear_with_fallback
    if "deepgemm" in linear.__name__:
        importlib.import_module("deep_gemm").set_pdl(True)
    if layouts.is_blackwell():
        fp8_utils.requant_block_scale_ue8m0_for_deepgemm(
            weight, scales, block, uses_deepgemm, torch.bfloat16, weight.shape
        )
    return Prepared(
        partial(linear, inputs.a, weight, block, scales),
        library=version_of("sglang"),
        dispatched=linear.__name__,
    )


@Needs(min_capability=(8, 9))
def fp8_quant(x: Tensor) -> Prepared:
    quantize = release.load("FP8 cast").sglang_per_token_group_quant_fp8
    run = partial(quantize, x, 128, column_major_scales=True, scale_tma_aligned=True)
    return Prepared(run, lambda raw: Cast(*raw), version_of("sglang"))


@Needs(min_capability=BLACKWELL)
def nvfp4_quant(inputs: Nvfp4Inputs) -> Prepared:
    run = partial(release.load("NVFP4 kernels").scaled_fp4_quant, inputs.x, inputs.global_scale)
    return layouts.with_undefined_padding(run, version_of("sglang"))


@Needs(min_capability=BLACKWELL, multiples={"n": 32, "k": 32})
def cutlass_nvfp4(inputs: Nvfp4GemmInputs) -> Prepared:
    gemm = release.load("NVFP4 kernels").cutlass_scaled_fp4_mm
    run = partial(gemm, *layouts.cutlass_fp4_arguments(inputs))
    return Prepared(run, library=version_of("sglang"))


@Needs(min_capability=(8, 0), multiples={"n": 64, "k": 64})
def marlin(inputs: W4A16Inputs) -> Prepared:
    from sglang.srt.layers.quantization import marlin_utils_fp4

    if not layers.fits_marlin(inputs):
        raise UnmetNeedError("needs N or K to be a multiple of 128")
    layer = layers.marlin_layer(inputs)
    marlin_utils_fp4.prepare_nvfp4_layer_for_marlin(layer)
    run = partial(marlin_utils_fp4.apply_fp4_marlin_linear, *layers.marlin_arguments(inputs, layer))
    return Prepared(run, library=version_of("sglang"))
