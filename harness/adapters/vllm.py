"""vLLM's kernels."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from narrowbench.harness.adapters import (
    BLACKWELL,
    DESKTOP_BLACKWELL,
    HOPPER,
    Adapter,
    Needs,
    Prepared,
    dotted,
    engines,
    layers,
    layouts,
    release_of,
    version_of,
)
from narrowbench.harness.adapters.engines import vllm as engine
from narrowbench.harness.adapters.releases import deepgemm as deepgemm_release
from narrowbench.harness.adapters.releases import vllm as release
from narrowbench.harness.adapters.targets import require_code
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.operations.casts import Nvfp4Inputs
from narrowbench.harness.operations.fp8_gemm import Fp8GemmInputs, Fp8LinearInputs
from narrowbench.harness.operations.nvfp4_gemm import Nvfp4GemmInputs, W4A16Inputs
from narrowbench.harness.records.cells import UnsupportedError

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

    _require_built(ops.cutlass_scaled_mm_supports_block_fp8)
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


def _linear(flag: str, kernel_names: str, needs: Needs) -> Adapter:
    """The layer under --linear-backend. `kernel_names` is how the promised classes begin."""

    def prepare(inputs: Fp8LinearInputs) -> Prepared:
        from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
        from vllm.model_executor.kernels.linear import init_fp8_linear_kernel
        from vllm.model_executor.layers.quantization.utils import fp8_utils, quant_utils

        _require_code()
        # A server turns these custom ops on for block FP8. The dispatcher asks a model its type.
        config = VllmConfig(compilation_config=CompilationConfig(custom_ops=["+quant_fp8"]))
        config.model_config = SimpleNamespace(hf_text_config=None, dtype=torch.bfloat16)
        if flag != "auto":
            engine.require_release()
            config.kernel_config.linear_backend = flag
        layer, shape = layers.fp8_layer(inputs), inputs.b.data.shape
        with set_current_vllm_config(config):
            with engines.refusals():
                kernel = init_fp8_linear_kernel(
                    activation_quant_key=quant_utils.kFp8Dynamic128Sym,
                    weight_quant_key=quant_utils.kFp8Static128BlockSym,
                    input_dtype=torch.bfloat16,
                    out_dtype=torch.bfloat16,
                    weight_shape=shape,
                )
            if not (name := type(kernel).__name__).startswith(kernel_names):
                raise engines.other_kernel("--linear-backend", flag, name)
            kernel.process_weights_after_loading(layer)
        tiles = fp8_utils.get_w8a8_block_fp8_configs
        return Prepared(
            partial(kernel.apply_weights, layer, inputs.a),
            library=version_of("vllm"),
            tuned=bool(tiles(*shape, 128, 128)) if name.startswith("Triton") else None,
            dispatched=name,
        )

    return Adapter(prepare, needs, slow_imports=engine.LAYER_IMPORTS)


_LAYER = partial(Needs, multiples={"k": 128})
default = _linear("auto", "", _LAYER(min_capability=(8, 9)))
linear_triton = _linear("triton", "Triton", _LAYER(min_capability=(8, 9)))
linear_deepgemm = _linear("deep_gemm", "DeepGemm", _LAYER(min_capability=HOPPER))
linear_cutlass = _linear("cutlass", "Cutlass", _LAYER(min_capability=HOPPER))


@Needs(min_capability=(8, 9))
def fp8_quant(x: Tensor) -> Prepared:
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    _require_code()
    # Left unset, use_ue8m0 turns itself on wherever DeepGEMM is usable.
    options = {"column_major_scales": True, "tma_aligned_scales": True, "use_ue8m0": False}
    run = partial(fp8_utils.per_token_group_quant_fp8, x, 128, **options)
    return Prepared(run, lambda raw: Cast(*raw), version_of("vllm"))


@Needs(min_capability=BLACKWELL)
def nvfp4_quant(inputs: Nvfp4Inputs) -> Prepared:
    from vllm import _custom_ops as ops

    _require_code(specific=True)
    run = partial(ops.scaled_fp4_quant, inputs.x, inputs.global_scale, is_sf_swizzled_layout=True)
    return Prepared(run, layouts.from_swizzled, version_of("vllm"))


@Needs(min_capability=BLACKWELL, multiples={"n": 32, "k": 32})
def cutlass_nvfp4(inputs: Nvfp4GemmInputs) -> Prepared:
    from vllm import _custom_ops as ops

    _require_built(ops.cutlass_scaled_mm_supports_fp4)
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

    layer = layers.marlin_layer(inputs)
    marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
    run = partial(marlin_utils_fp4.apply_fp4_marlin_linear, *layers.marlin_arguments(inputs, layer))
    notes = () if layers.fits_marlin(inputs) else ("pads N or K inside the timed call",)
    return Prepared(
        run, library=version_of("vllm"), notes=notes, is_newer_ptx=release_of("vllm") >= (0, 35)
    )


def _require_code(*, specific: bool = False) -> None:
    require_code(version_of("vllm"), release.kernel_files(), specific=specific)


def _require_built(supports: Callable[[int], bool]) -> None:
    """vLLM's own answer may go by the CUDA version, and not by what was compiled."""
    _require_code(specific=True)
    major, minor = capability = torch.cuda.get_device_capability()
    if not supports(10 * major + minor):
        raise UnsupportedError(
            f"this build has no kernel for compute capability {dotted(capability)}"
        )
