"""Casts in plain torch: what you get with no kernel library. They work in float32."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from narrowbench.harness.adapters import Needs, Prepared, version_of
from narrowbench.harness.adapters.common.layouts import from_swizzled, mx_casts
from narrowbench.harness.adapters.common.torch_compile import compiled
from narrowbench.harness.formats import hadamard
from narrowbench.harness.formats.elements import E2M1, E4M3, Element
from narrowbench.harness.formats.layouts import swizzle
from narrowbench.harness.formats.nvfp4 import BLOCK_SIZE
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.operations.casts import ELEMENTS, MxInputs, Nvfp4Inputs, RhtInputs
from narrowbench.harness.operations.fused_casts import NormInputs

# Triton has no E4M3 before Ada.
WRITES_FP8 = Needs(min_capability=(8, 9), on_cpu=True)


def fp8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Cast to FP8 in blocks of 1 x 128, and give the scales transposed."""
    blocks, amax = _blocks(x, 128)
    scales = amax.clamp_min(1e-10) / E4M3.largest
    return _encode(E4M3, blocks / scales), scales.flatten(1).T.contiguous()


@WRITES_FP8
def fp8_quant(x: Tensor) -> Prepared:
    return compiled(fp8_rows, x, lambda raw: Cast(raw[0], raw[1].T), version_of("torch"))


@WRITES_FP8
def mx_cast(inputs: MxInputs) -> Prepared:
    mode, size = inputs.mode, inputs.block_size

    def along(x: Tensor, dim: int) -> Tensor:
        return x.T.contiguous() if dim else x

    def normalize(x: Tensor) -> list[Tensor]:
        return [part for dim in mode.dims for part in _normalize(along(x, dim), size)]

    if mode.format is None:
        return compiled(normalize, inputs.x, lambda raw: raw, version_of("torch"))
    element, rceil = ELEMENTS[mode.format], mode.scaling == "rceil"
    return compiled(
        lambda x: [_mx(along(x, dim), size, element, rceil) for dim in mode.dims],
        inputs.x,
        mx_casts,
        version_of("torch"),
    )


@Needs()
def nvfp4_eager(inputs: Nvfp4Inputs) -> Prepared:
    return Prepared(
        partial(_nvfp4, inputs.x, inputs.global_scale), from_swizzled, version_of("torch")
    )


@WRITES_FP8
def nvfp4_compiled(inputs: Nvfp4Inputs) -> Prepared:
    scale = inputs.global_scale
    return compiled(lambda x: _nvfp4(x, scale), inputs.x, from_swizzled, version_of("torch"))


@WRITES_FP8
def nvfp4_rht(inputs: RhtInputs) -> Prepared:
    identity = torch.eye(hadamard.SIZE, device=inputs.x.device)
    matrix, stochastic = hadamard.hadamard_transform(identity).bfloat16(), inputs.stochastic

    def two_level(x: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        scale = E4M3.largest * E2M1.largest / x.abs().amax().float().clamp_min(1e-30)
        return _nvfp4(x, scale, stochastic), scale

    def cast(x: Tensor) -> list[tuple[tuple[Tensor, Tensor], Tensor]]:
        rotated = x.T.reshape(-1, hadamard.SIZE) @ matrix
        return [two_level(x), two_level(rotated.view(x.shape[1], -1))]

    return compiled(
        cast, inputs.x, lambda raw: [from_swizzled(*part) for part in raw], version_of("torch")
    )


@WRITES_FP8
def silu_quant(x: Tensor) -> Prepared:
    def activated(values: Tensor) -> Tensor:
        gate, up = values.float().chunk(2, dim=1)
        return functional.silu(gate) * up

    return _then_cast(activated, x)


@WRITES_FP8
def norm_quant(inputs: NormInputs) -> Prepared:
    weight, epsilon = inputs.weight, inputs.epsilon

    def normalized(values: Tensor) -> Tensor:
        wide = values.float()
        return wide * (wide.square().mean(1, keepdim=True) + epsilon).rsqrt() * weight

    return _then_cast(normalized, inputs.x)


def _then_cast(before: Callable[[Tensor], Tensor], x: Tensor) -> Prepared:
    return compiled(
        lambda values: fp8_rows(before(values)),
        x,
        lambda raw: Cast(raw[0], raw[1].T),
        version_of("torch"),
    )


def _blocks(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    blocks = x.reshape(x.shape[0], -1, size).float()
    return blocks, blocks.abs().amax(dim=2, keepdim=True)


def _normalize(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    blocks, amax = _blocks(x, size)
    values = blocks / torch.where(amax > 0, amax, 1)
    return values.flatten(1).to(x.dtype), amax.flatten(1).to(x.dtype)


def _mx(x: Tensor, size: int, element: Element, rceil: bool) -> tuple[Tensor, Tensor]:
    blocks, amax = _blocks(x, size)
    bits, (mantissa, exponent) = amax.view(torch.int32), math.frexp(element.largest)
    if rceil:
        # This carries into the exponent just when the mantissa exceeds the largest element's.
        bits = bits + (0x7FFFFF - int((2 * mantissa - 1) * 2**23))
    biased = ((bits >> 23) - (exponent - 1)).clamp_min(0)
    reciprocal = ((254 - biased) << 23).view(torch.float32)
    return _encode(element, blocks * reciprocal), biased.flatten(1).to(torch.uint8)


def _nvfp4(x: Tensor, global_scale: Tensor, stochastic: bool = False) -> tuple[Tensor, Tensor]:
    blocks, amax = _blocks(x, BLOCK_SIZE)
    scales = (amax * global_scale / E2M1.largest).clamp_max(E4M3.largest).to(torch.float8_e4m3fn)
    factors = torch.where(scales.float() > 0, global_scale / scales.float(), 0)
    return _encode(E2M1, blocks * factors, stochastic), swizzle(scales.flatten(1))


def _encode(element: Element, blocks: Tensor, stochastic: bool = False) -> Tensor:
    values = blocks.flatten(1).clamp(-element.largest, element.largest)
    if element is E4M3:
        return values.to(torch.float8_e4m3fn)
    # The codes rise in a line with the value, with a bend at 2 and one at 4.
    size = values.abs()
    start = torch.where(size < 2, 0, torch.where(size < 4, 2, 4))
    steps = size * torch.where(size < 2, 2.0, torch.where(size < 4, 1.0, 0.5))
    if stochastic:
        steps = steps.floor() + (torch.rand_like(steps) < steps - steps.floor())
    codes = (start + steps.round().int() + 8 * (values < 0)).to(torch.uint8)
    pairs: Tensor = codes.unflatten(1, (-1, 2))
    return pairs[..., 0] | pairs[..., 1] << 4
