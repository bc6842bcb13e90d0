"""Matrix products in cuBLAS and in plain torch, and the copy that measures bandwidth."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from narrowbench.harness.adapters import BLACKWELL, HOPPER, Needs, Prepared, version_of
from narrowbench.harness.adapters.common.layouts import column_major, swizzled_scales
from narrowbench.harness.adapters.torch import releases as release
from narrowbench.harness.adapters.torch.experts import emulation_note
from narrowbench.harness.formats.elements import E2M1
from narrowbench.harness.formats.nvfp4 import Nvfp4Tensor
from narrowbench.harness.formats.weights import INT4_ZERO
from narrowbench.harness.operations.fp8_gemm import Fp8GemmInputs
from narrowbench.harness.operations.gemm import Matrices
from narrowbench.harness.operations.nvfp4_gemm import Nvfp4GemmInputs
from narrowbench.harness.operations.weight_gemms import Int4Inputs, W8A8Inputs
from narrowbench.harness.records.cells import UnmetNeedError

_FEWEST_INT8_ROWS = 17
_INNER_TILES = 8


@Needs(min_capability=HOPPER, max_capability=HOPPER, multiples={"m": 4, "n": 16, "k": 16})
def cublas(inputs: Fp8GemmInputs) -> Prepared:
    a, a_scales, b = inputs.a.data, column_major(inputs.a.scales), inputs.b.data.T
    b_scales = functional.pad(inputs.b.scales, (0, -inputs.b.scales.shape[1] % 4)).T
    rows, blocks = functional.ScalingType.BlockWise1x128, functional.ScalingType.BlockWise128x128
    return Prepared(
        lambda: functional.scaled_mm(
            a, b, a_scales, rows, b_scales, blocks, output_dtype=torch.bfloat16
        ),
        library=version_of("torch"),
    )


@Needs()
def emulated(inputs: Fp8GemmInputs | W8A8Inputs) -> Prepared:
    return Prepared(
        lambda: inputs.a.dequantize().bfloat16() @ inputs.b.dequantize().bfloat16().T,
        library=version_of("torch"),
        notes=("emulated: decodes both operands to BF16 inside the timed call",),
    )


@Needs(min_capability=BLACKWELL, multiples={"n": 16, "k": 32})
def cublas_nvfp4(inputs: Nvfp4GemmInputs) -> Prepared:
    """Prepare cuBLAS's NVFP4 GEMM.

    Like its rivals, it gets the product of the global scales ready made, where torch allows.
    """
    release.require_scaled_mm()
    if (gemm := release.scaled_mm_with_alpha()) is None:
        return _two_level_nvfp4(inputs)
    a, b = (x.data.view(torch.float4_e2m1fn_x2) for x in (inputs.a, inputs.b))
    a_scales, b_scales = swizzled_scales(inputs.a), swizzled_scales(inputs.b)
    recipe, swizzle = functional.ScalingType.BlockWise1x16, functional.SwizzleType.SWIZZLE_32_4_4
    out = torch.empty(len(a), len(b), dtype=inputs.dtype, device=a.device)
    arguments = out, a, b.T, a_scales, recipe, b_scales, recipe, swizzle, swizzle
    run = partial(gemm, *arguments, beta=0.0, alpha=inputs.alpha().item())
    return Prepared(run, library=version_of("torch"))


def _two_level_nvfp4(inputs: Nvfp4GemmInputs) -> Prepared:
    a, b = (x.data.view(torch.float4_e2m1fn_x2) for x in (inputs.a, inputs.b))
    a_scales, b_scales = (
        [swizzled_scales(x), (1 / x.global_scale).reshape(1)] for x in (inputs.a, inputs.b)
    )
    recipe = [functional.ScalingType.BlockWise1x16, functional.ScalingType.TensorWise]
    swizzle = [functional.SwizzleType.SWIZZLE_32_4_4, functional.SwizzleType.NO_SWIZZLE]
    arguments = a, b.T, a_scales, recipe, b_scales, recipe, swizzle, swizzle
    return Prepared(
        lambda: functional.scaled_mm(*arguments, output_dtype=inputs.dtype),
        library=version_of("torch"),
        notes=("multiplies the two global scales in a kernel of its own, inside the timed call",),
    )


@Needs()
def emulated_nvfp4(inputs: Nvfp4GemmInputs) -> Prepared:
    every_byte = torch.arange(256, dtype=torch.uint8, device=inputs.a.data.device)
    pairs, alpha = E2M1.decode(every_byte[:, None], 2).to(inputs.dtype), inputs.alpha().item()

    def decoded(x: Nvfp4Tensor) -> Tensor:
        # A code times its scale is exact in either 16-bit type.
        blocks = pairs[x.data.int()].view(*x.scales.shape, -1)
        return (blocks * x.scales.to(inputs.dtype)[:, :, None]).flatten(1)

    # As alpha, the global scales apply before the sum is rounded, which FP16 needs.
    unused = pairs.new_zeros(())
    return Prepared(
        lambda: torch.addmm(unused, decoded(inputs.a), decoded(inputs.b).T, beta=0, alpha=alpha),
        library=version_of("torch"),
        notes=("emulated: decodes both operands to 16 bits inside the timed call",),
    )


@Needs()
def bf16(inputs: Matrices) -> Prepared:
    a, b = inputs.a, inputs.b.T
    return Prepared(lambda: a @ b, library=version_of("torch"))


@Needs(min_capability=(8, 9), multiples={"n": 16, "k": 16})
def fp8_unscaled(inputs: Matrices) -> Prepared:
    a, b, one = inputs.a, inputs.b.T, torch.ones((), device=inputs.a.device)
    return Prepared(
        lambda: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=True),
        library=version_of("torch"),
    )


@Needs()
def copy(source: Tensor) -> Prepared:
    target = torch.empty_like(source)
    return Prepared(lambda: target.copy_(source), library=version_of("torch"))


@Needs(min_capability=(8, 9), multiples={"n": 16, "k": 16})
def w8a8(inputs: W8A8Inputs) -> Prepared:
    a, b = inputs.a, inputs.b
    assert a.scales is not None
    assert b.scales is not None
    a_scales, b_scales, weight = a.scales, b.scales.T, b.data.T
    if b.format != "int8-channel":
        return Prepared(
            lambda: torch._scaled_mm(a.data, weight, a_scales, b_scales, out_dtype=torch.bfloat16),
            library=version_of("torch"),
        )
    if len(a.data) < _FEWEST_INT8_ROWS:
        raise UnmetNeedError(f"needs M to be {_FEWEST_INT8_ROWS} or more for INT8")
    return Prepared(
        lambda: (torch._int_mm(a.data, weight) * a_scales * b_scales).bfloat16(),
        library=version_of("torch"),
        notes=("applies the scales in further kernels",),
    )


@Needs(
    min_capability=(8, 0),
    multiples={"n": 8, "k": 16 * _INNER_TILES},
    values={"group_size": [32, 64, 128, 256], "dtype": ["bf16"]},
)
def tinygemm(inputs: Int4Inputs) -> Prepared:
    """Prepare torch's INT4 GEMM.

    It wants the first code in a byte's high half, and beside each scale the value of an 8.
    """
    data, scales = inputs.b.data, inputs.b.scales
    assert scales is not None
    packed = torch._convert_weight_to_int4pack(data << 4 | data >> 4, _INNER_TILES)
    zeros = inputs.b.zeros
    offsets = torch.zeros_like(scales) if zeros is None else (INT4_ZERO - zeros.int()) * scales
    pairs = torch.stack([scales.T, offsets.T], dim=2)
    return Prepared(
        lambda: torch._weight_int4pack_mm(inputs.a, packed, inputs.group_size, pairs),
        library=version_of("torch"),
    )


@Needs()
def int4_emulated(inputs: Int4Inputs) -> Prepared:
    return Prepared(
        lambda: inputs.a @ inputs.b.dequantize().to(inputs.a.dtype).T,
        library=version_of("torch"),
        notes=(emulation_note(inputs.a),),
    )
