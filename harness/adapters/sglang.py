"""SGLang's kernels, called as its server calls them."""

import torch

from harness.adapters import Needs, Prepared, version_of
from harness.adapters.layouts import column_major, deepgemm_scales
from harness.operations.gemm import Fp8GemmInputs


@Needs(min_capability=(9, 0), max_capability=(10, 3), multiples={"n": 64, "k": 128})
def deepgemm(inputs: Fp8GemmInputs) -> Prepared:
    import deep_gemm

    deep_gemm.set_pdl(True)
    a_scales, b_scales = deepgemm_scales(inputs, deep_gemm.transform_sf_into_required_layout)
    a, b = (inputs.a.data, a_scales), (inputs.b.data, b_scales)
    out = inputs.empty_output()

    def run() -> torch.Tensor:
        # SGLang leaves `compiled_dims` empty, so unlike vLLM it does not compile N and K in.
        deep_gemm.fp8_gemm_nt(a, b, out)
        return out

    return Prepared(run, library=version_of("deep_gemm"))


@Needs(min_capability=(8, 9))
def triton(inputs: Fp8GemmInputs) -> Prepared:
    from sglang.srt.layers.quantization import fp8_kernel

    a, b, (_, n, k) = inputs.a, inputs.b, inputs.shape
    return Prepared(
        lambda: fp8_kernel.w8a8_block_fp8_matmul_triton(
            a.data, b.data, a.scales, b.scales, [128, 128], output_dtype=torch.bfloat16
        ),
        library=version_of("sglang"),
        tuned=bool(fp8_kernel.get_w8a8_block_fp8_configs(n, k, 128, 128)),
    )


@Needs(min_capability=(9, 0), multiples={"n": 128, "k": 128})
def cutlass(inputs: Fp8GemmInputs) -> Prepared:
    import sgl_kernel

    a, a_scales = inputs.a.data, column_major(inputs.a.scales)
    b, b_scales = inputs.b.data.T, inputs.b.scales.T
    return Prepared(
        lambda: sgl_kernel.fp8_blockwise_scaled_mm(a, b, a_scales, b_scales, torch.bfloat16),
        library=version_of("sgl_kernel"),
        notes=("pads M to a multiple of 4 inside the timed call",) if len(a) % 4 else (),
    )
