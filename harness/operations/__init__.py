"""An operation owns its inputs, reference, tolerance and counts."""

from harness.operations import casts, copy, fp8_gemm, gemm, nvfp4_gemm
from harness.operations.problem import Operation

OPERATIONS = {
    "fp8-gemm": Operation(revision=1, build=fp8_gemm.fp8_gemm),
    "fp8-linear": Operation(revision=1, build=fp8_gemm.fp8_linear),
    "fp8-quant": Operation(revision=1, build=casts.fp8_quant),
    "nvfp4-gemm": Operation(revision=1, build=nvfp4_gemm.nvfp4_gemm),
    "nvfp4-w4a16-gemm": Operation(revision=1, build=nvfp4_gemm.w4a16_gemm),
    "nvfp4-quant": Operation(revision=1, build=casts.nvfp4_quant),
    "nvfp4-rht": Operation(revision=1, build=casts.nvfp4_rht),
    "mx-cast": Operation(revision=1, build=casts.mx_cast),
    "bf16-gemm": Operation(revision=1, build=gemm.bf16_gemm),
    "fp8-unscaled-gemm": Operation(revision=1, build=gemm.fp8_unscaled_gemm),
    "copy": Operation(revision=1, build=copy.copy),
}
