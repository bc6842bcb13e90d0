"""Matrix products: A is M x K, B is N x K, and the result is A times B transposed."""

from functools import partial

from narrowbench.harness.records.operations import int4
from narrowbench.harness.records.operations.description import Description

_PROBE_SHAPES = {
    "small": {"m": 72, "n": 384, "k": 1024},
    "one-row": {"m": 1, "n": 384, "k": 1024},
    "partial-tile": {"m": 1093, "n": 256, "k": 384},
    "partial-block": {"m": 37, "n": 592, "k": 720},
}
_gemm = partial(
    Description,
    axes=("m", "n", "k"),
    rate="flops",
    activations=("m", "k"),
    weight=("n", "k"),
    probe_shapes=_PROBE_SHAPES,
    footprint=lambda case: 16 * (case["m"] + case["n"]) * case["k"] + 24 * case["m"] * case["n"],
)
_INPUTS = {"inputs": ("gaussian", "outliers")}
_BF16, _EITHER = {"dtype": ("bf16",)}, {"dtype": ("bf16", "fp16")}
_EIGHT_BITS = {"format": ("fp8-channel", "fp8-tensor", "int8-channel")}
_NVFP4_WEIGHT = ("b", "b_scales", "b_swizzled_scales", "alpha")

DESCRIPTIONS = [
    _gemm(
        name="fp8-gemm",
        title="FP8 product with block scales",
        builder="harness.operations.fp8_gemm:fp8_gemm",
        fields={**_BF16, **_INPUTS, "scales": ("float32", "pow2")},
        arguments=("a", "a_scales", "b", "b_scales"),
        quantiser="fp8-quant",
    ),
    _gemm(
        name="fp8-linear",
        title="A whole FP8 layer, from BF16 activations",
        builder="harness.operations.fp8_gemm:fp8_linear",
        fields={**_BF16, **_INPUTS},
        arguments=("a", "b", "b_scales"),
    ),
    _gemm(
        name="nvfp4-gemm",
        title="NVFP4 product (W4A4)",
        builder="harness.operations.nvfp4_gemm:nvfp4_gemm",
        fields={**_EITHER, **_INPUTS},
        arguments=("a", "a_scales", "a_swizzled_scales", *_NVFP4_WEIGHT, "dtype"),
        quantiser="nvfp4-quant",
        ceiling="fp4",
    ),
    _gemm(
        name="nvfp4-w4a16-gemm",
        title="Product of 16-bit activations and NVFP4 weights",
        builder="harness.operations.nvfp4_gemm:w4a16_gemm",
        fields={**_EITHER, **_INPUTS},
        arguments=("a", *_NVFP4_WEIGHT),
    ),
    _gemm(
        name="w8a8-gemm",
        title="8-bit product with a scale for each row, or for each matrix",
        builder="harness.operations.weight_gemms:w8a8_gemm",
        fields={**_EIGHT_BITS, **_BF16, **_INPUTS},
        arguments=("a", "a_scales", "b", "b_scales", "format"),
    ),
    _gemm(
        name="w8a16-gemm",
        title="Product of BF16 activations and 8-bit weights",
        builder="harness.operations.weight_gemms:w8a16_gemm",
        fields={**_EIGHT_BITS, **_BF16, **_INPUTS},
        arguments=("a", "b", "b_scales", "format"),
    ),
    _gemm(
        name="int4-gemm",
        title="Product of 16-bit activations and INT4 weights",
        builder="harness.operations.weight_gemms:int4_gemm",
        fields={**int4.FIELDS, **_INPUTS},
        optional={"scheme": {}},
        arguments=("a", "b", "b_scales", "b_zeros", "group_size", "dtype"),
        probed_values={"group_size": (32, 128)},
    ),
    _gemm(
        name="bf16-gemm",
        title="Product of the unquantised matrices",
        builder="harness.operations.gemm:bf16_gemm",
        fields={**_BF16, **_INPUTS},
        ceiling="bf16",
        yardstick="BF16",
    ),
    _gemm(
        name="fp8-unscaled-gemm",
        title="FP8 product with no scales and fast accumulation",
        builder="harness.operations.gemm:fp8_unscaled_gemm",
        ceiling="fp8",
    ),
]
