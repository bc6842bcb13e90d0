"""The formats in which checkpoints store weights. A value is its code times its block's scale."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from narrowbench.harness.formats.blocks import block_amax, per_tile, tiled, untiled
from narrowbench.harness.formats.elements import E2M1, E4M3, power_of_two
from narrowbench.harness.formats.layouts import pack_nibbles, unpack_nibbles
from narrowbench.harness.formats.mx import quantize_mx
from narrowbench.harness.formats.nvfp4 import quantize_nvfp4

INT4_GROUP = 128
_INT4_ZERO = 8  # The stored nibble of the code 0.
_E8M0_BIAS = 127
_WHOLE = 0  # As the side of a block: the whole side of the matrix.


@dataclass(frozen=True)
class Format:
    element: str
    largest: float  # Of a code.
    block: tuple[int, int] = (_WHOLE, _WHOLE)
    scale_dtype: torch.dtype = torch.float32

    def block_in(self, rows: int, columns: int) -> tuple[int, int]:
        return self.block[0] or rows, self.block[1] or columns

    def encode(self, codes: Tensor) -> Tensor:
        """Store a matrix of codes. Four-bit ones go two to a byte, the first in the low half."""
        if self.element == "e2m1":
            return E2M1.encode(codes)
        if self.element == "int4":
            return pack_nibbles((codes + _INT4_ZERO).to(torch.uint8))
        return codes.to(_STORED[self.element])

    def decode(self, data: Tensor) -> Tensor:
        if self.element == "e2m1":
            every_byte = torch.arange(256, dtype=torch.uint8, device=data.device)
            return E2M1.decode(every_byte[:, None], 2).float()[data.int()].flatten(-2)
        if self.element == "int4":
            nibbles = unpack_nibbles(data.flatten(0, -2)).view(*data.shape[:-1], -1)
            return nibbles.float() - _INT4_ZERO
        return data.float()


_STORED = {"bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "int8": torch.int8}
FORMATS = {
    "bf16": Format("bf16", 1),
    "fp8-block": Format("e4m3", E4M3.largest, (128, 128)),
    "fp8-channel": Format("e4m3", E4M3.largest, (1, _WHOLE)),
    "fp8-tensor": Format("e4m3", E4M3.largest),
    "int8-channel": Format("int8", 127, (1, _WHOLE)),
    "int4": Format("int4", 7, (1, INT4_GROUP), torch.bfloat16),
    "mxfp4": Format("e2m1", E2M1.largest, (1, 32), torch.uint8),
    "nvfp4": Format("e2m1", E2M1.largest, (1, 16), torch.float8_e4m3fn),
}


@dataclass(frozen=True)
class Weights:
    """A matrix, or a stack with one for each expert. Its sides are whole numbers of blocks."""

    format: str
    data: Tensor
    scales: Tensor | None = None  # One for each block, in the blocks' own order.
    global_scales: Tensor | None = None  # Of NVFP4: one further factor for each matrix.

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(x for x in (self.data, self.scales, self.global_scales) if x is not None)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def __getitem__(self, expert: int | Tensor) -> "Weights":
        return Weights(self.format, *(tensor[expert] for tensor in self.tensors))

    def dequantize(self) -> Tensor:
        values = FORMATS[self.format].decode(self.data)
        if self.scales is None:
            return values
        scales = self.scales.float()
        if self.scales.dtype == torch.uint8:
            scales = power_of_two(self.scales.long() - _E8M0_BIAS).float()
        if self.global_scales is not None:
            scales = scales * self.global_scales[..., None, None]
        down, across = scales.shape[-2:]
        blocks: Tensor = values.unflatten(-1, (across, -1)).unflatten(-3, (down, -1))
        return blocks.mul_(scales[..., :, None, :, None]).flatten(-2).flatten(-3, -2)


def quantize_weights(
    x: Tensor, name: str, *, block: tuple[int, int] | None = None, pow2: bool = False
) -> Weights:
    """With `pow2`, each scale is rounded up to a power of two, and simple values stay exact."""
    if name == "bf16":
        return Weights(name, x.bfloat16())
    if name == "mxfp4":
        mx = quantize_mx(E2M1, x, scaling="rceil")
        return Weights(name, mx.data, mx.scales)
    if name == "nvfp4":
        fp4 = quantize_nvfp4(x)
        return Weights(name, fp4.data, fp4.scales, (1 / fp4.global_scale.double()).float())
    form = FORMATS[name]
    tiles = tiled(x.float(), block or form.block_in(*x.shape))
    amax = block_amax(tiles)
    # CUDA divides by a Python number through its reciprocal, which can differ by one bit.
    scales = torch.where(amax > 0, amax / torch.full_like(amax, form.largest), 1.0)
    if pow2:
        fractions, exponents = torch.frexp(scales)
        scales = power_of_two(exponents - (fractions == 0.5).int())
    scales = scales.to(form.scale_dtype)
    codes = untiled(tiles / per_tile(scales.float()), x.shape).clamp_(-form.largest, form.largest)
    return Weights(name, form.encode(codes if form.element == "e4m3" else codes.round_()), scales)


def from_codes(name: str, codes: Tensor, scales: Tensor) -> Weights:
    """A matrix with these codes, and these powers of two for its blocks' scales."""
    form = FORMATS[name]
    if name == "bf16":
        return Weights(name, form.encode(codes * scales))
    weights = Weights(name, form.encode(codes))
    if name == "mxfp4":
        return replace(weights, scales=(torch.frexp(scales).exponent + _E8M0_BIAS - 1).byte())
    if name == "nvfp4":
        factor = scales.max() / 256  # As in a checkpoint, the largest scale is near E4M3's top.
        return replace(weights, scales=(scales / factor).to(form.scale_dtype), global_scales=factor)
    return replace(weights, scales=scales.to(form.scale_dtype))


def stacked(matrices: Iterable[Weights]) -> Weights:
    first, *_ = each = list(matrices)
    parts = zip(*(weights.tensors for weights in each), strict=True)
    return Weights(first.format, *(torch.stack(tensors) for tensors in parts))
