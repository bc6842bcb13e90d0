"""vLLM's kernels."""

import torch

from harness.adapters import Needs, Prepared, UnsupportedError, version_of
from harness.adapters.layouts import column_major, deepgemm_scales, is_blackwell
from harness.operations.gemm import Fp8GemmInputs


@Needs(min_capability=(9, 0), max_capability=(10, 3), multiples={"n": 64, "k": 128})
def deepgemm(inputs: Fp8GemmInputs) -> Prepared:
    from vllm.utils import deep_gemm as wrapper

    # The wrapper prefers an installed DeepGEMM to the one that vLLM ships.
    module = wrapper._import_deep_gemm()
    if module is None:
        raise ImportError("vLLM could not import DeepGEMM; the log has the cause")
    a_scales, b_scales = deepgemm_scales(inputs, wrapper.transform_sf_into_required_layout)
    a, b = (inputs.a.data, a_scales), (inputs.b.data, b_scales)
    out, packed = inputs.empty_output(), is_blackwell()

    def run() -> torch.Tensor:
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
@Needs(min_capability=(9, 0), multiples={"n": 16, "k": 16})
def cutlass(inputs: Fp8GemmInputs) -> Prepared:
    from vllm import _custom_ops as ops

    major, minor = torch.cuda.get_device_capability()
    if not ops.cutlass_scaled_mm_supports_block_fp8(10 * major + minor):
        raise UnsupportedError(f"this build has no kernel for compute capability {major}.{minor}")
    a, a_scales = inputs.a.data, column_major(inputs.a.scales)
    b, b_scales = inputs.b.data.T, inputs.b.scales.T
    return Prepared(
        lambda: ops.cutlass_scaled_mm(a, b, a_scales, b_scales, torch.bfloat16),
        library=version_of("vllm"),
    )
