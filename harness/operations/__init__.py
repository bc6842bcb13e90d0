"""An operation owns its inputs, reference, tolerance and counts."""

from harness.operations import copy, gemm
from harness.operations.problem import Operation

OPERATIONS = {
    "fp8-gemm": Operation(revision=1, build=gemm.fp8_gemm),
    "bf16-gemm": Operation(revision=1, build=gemm.bf16_gemm),
    "fp8-unscaled-gemm": Operation(revision=1, build=gemm.fp8_unscaled_gemm),
    "copy": Operation(revision=1, build=copy.copy),
}
