"""W8A8 and INT4 products, and fused casts, in torch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from narrowbench.harness.adapters import Needs, Prepared, torch_casts, version_of
from narrowbench.harness.adapters.compiling import compiled
from narrowbench.harness.adapters.experts.pytorch import emulation_note
from narrowbench.harness.formats.weights import INT4_ZERO
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.operations.fused_casts import NormInputs
from narrowbench.harness.operations.weight_gemms import Int4Inputs, W8A8Inputs
from narrowbench.harness.records.cells import UnmetNeedError

_FEWEST_INT8_ROWS = 17
_INNER_TILES = 8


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
    """It wants the first code in a byte's high half, and beside each scale the value of an 8."""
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


@torch_casts.WRITES_FP8
def silu_quant(x: Tensor) -> Prepared:
    def activated(values: Tensor) -> Tensor:
        gate, up = values.float().chunk(2, dim=1)
        return functional.silu(gate) * up

    return _then_cast(activated, x)


@torch_casts.WRITES_FP8
def norm_quant(inputs: NormInputs) -> Prepared:
    weight, epsilon = inputs.weight, inputs.epsilon

    def normalized(values: Tensor) -> Tensor:
        wide = values.float()
        return wide * (wide.square().mean(1, keepdim=True) + epsilon).rsqrt() * weight

    return _then_cast(normalized, inputs.x)


def _then_cast(before: Callable[[Tensor], Tensor], x: Tensor) -> Prepared:
    return compiled(
        lambda values: torch_casts.fp8_rows(before(values)),
        x,
        lambda raw: Cast(raw[0], raw[1].T),
        version_of("torch"),
    )
