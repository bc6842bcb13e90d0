"""The formats in which checkpoints store weights. A value is its code times its block's scale."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor

from narrowbench.harness.formats.blocks import block_amax, per_tile, tiled, untiled
from narrowbench.harness.formats.elements import E2M1, E4M3, E8M0_BIAS, power_of_two
from narrowbench.harness.formats.layouts import pack_nibbles, unpack_nibbles
from narrowbench.harness.formats.mx import quantize_mx
from narrowbench.harness.formats.nvfp4 import quantize_nvfp4
from narrowbench.harness.records.operations.int4 import GROUP_SIZE, SYMMETRIC, WITH_ZERO_POINTS

INT4_ZERO = 8  # The stored nibble of the code 0, unless each group has its own.
INT4_TOP = 15
_WHOLE = 0  # As the side of a block: the whole side of the matrix.


@dataclass(frozen=True)
class WeightFormat:
    name: str
    element: str
    largest: float  # Of a code.
    block: tuple[int, int] = (_WHOLE, _WHOLE)
    scale_dtype: torch.dtype = torch.float32
    scheme: str = SYMMETRIC  # Of INT4.

    @property
    def has_zero_points(self) -> bool:
        return self.scheme in WITH_ZERO_POINTS

    def block_in(self, rows: int, columns: int) -> tuple[int, int]:
        return self.block[0] or rows, self.block[1] or columns

    def encode(self, codes: Tensor) -> Tensor:
        """Store a matrix of codes. Four-bit ones go two to a byte, the first in the low half."""
        if self.element == "e2m1":
            return E2M1.encode(codes)
        if self.element == "int4":
            return pack_nibbles((codes + INT4_ZERO).to(torch.uint8))
        return codes.to(_STORED[self.element])

    def decode(self, data: Tensor) -> Tensor:
        if self.element == "e2m1":
            every_byte = torch.arange(256, dtype=torch.uint8, device=data.device)
            return E2M1.decode(every_byte[:, None], 2).float()[data.int()].flatten(-2)
        if self.element == "int4":
            nibbles = unpack_nibbles(data.flatten(0, -2)).view(*data.shape[:-1], -1)
            return nibbles.float() - INT4_ZERO
        return data.float()


_STORED = {"bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "int8": torch.int8}
FORMATS = {
    form.name: form
    for form in (
        WeightFormat("bf16", "bf16", 1),
        WeightFormat("fp8-block", "e4m3", E4M3.largest, (128, 128)),
        WeightFormat("fp8-channel", "e4m3", E4M3.largest, (1, _WHOLE)),
        WeightFormat("fp8-tensor", "e4m3", E4M3.largest),
        WeightFormat("int8-channel", "int8", 127, (1, _WHOLE)),
        WeightFormat("int4", "int4", 7, (1, GROUP_SIZE), torch.bfloat16),
        WeightFormat("mxfp4", "e2m1", E2M1.largest, (1, 32), torch.uint8),
        WeightFormat("nvfp4", "e2m1", E2M1.largest, (1, 16), torch.float8_e4m3fn),
    )
}


def int4_format(group_size: int, scheme: str, dtype: torch.dtype) -> WeightFormat:
    """Give INT4 as one checkpoint has it. Its scales have the type of its activations."""
    return replace(FORMATS["int4"], block=(1, group_size), scale_dtype=dtype, scheme=scheme)


@dataclass(frozen=True)
class Weights:
    """A matrix, or a stack with one for each expert. Its sides are whole numbers of blocks."""

    format: str
    data: Tensor
    scales: Tensor | None = None  # One for each block, in the blocks' own order.
    global_scales: Tensor | None = None  # Of NVFP4: one further factor for each matrix.
    zeros: Tensor | None = None  # Of INT4 with zero points: each group's nibble for 0, in a byte.
    scheme: str = SYMMETRIC

    @property
    def form(self) -> WeightFormat:
        if self.format != "int4" or self.scales is None:
            return FORMATS[self.format]
        group_size = 2 * self.data.shape[-1] // self.scales.shape[-1]
        return int4_format(group_size, self.scheme, self.scales.dtype)

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(self.named_tensors.values())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def __getitem__(self, expert: int | Tensor) -> "Weights":
        return self.map(lambda tensor: tensor[expert])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Weights":
        """Give these weights with each of their tensors changed."""
        changed: dict[str, Any] = {name: change(x) for name, x in self.named_tensors.items()}
        return replace(self, **changed)

    def dequantize(self) -> Tensor:
        values = FORMATS[self.format].decode(self.data)
        if self.scales is None:
            return values
        scales = self.scales.float()
        if self.scales.dtype == torch.uint8:
            scales = power_of_two(self.scales.long() - E8M0_BIAS).float()
        if self.global_scales is not None:
            scales = scales * self.global_scales[..., None, None]
        down, across = scales.shape[-2:]
        blocks: Tensor = values.unflatten(-1, (across, -1)).unflatten(-3, (down, -1))
        if self.zeros is not None:
            blocks += INT4_ZERO - self.zeros.float()[..., :, None, :, None]
        return blocks.mul_(scales[..., :, None, :, None]).flatten(-2).flatten(-3, -2)


def quantize_weights(x: Tensor, form: WeightFormat, *, pow2: bool = False) -> Weights:
    """Quantise a matrix. With `pow2`, scales are powers of two, and simple values stay exact."""
    name = form.name
    if name == "bf16":
        return Weights(name, x.bfloat16())
    if name == "mxfp4":
        mx = quantize_mx(E2M1, x, scaling="rceil")
        return Weights(name, mx.data, mx.scales)
    if name == "nvfp4":
        fp4 = quantize_nvfp4(x)
        return Weights(name, fp4.data, fp4.scales, (1 / fp4.global_scale.double()).float())
    if form.has_zero_points:
        return _with_zero_points(x, form, pow2=pow2)
    tiles = tiled(x.float(), form.block_in(*x.shape))
    scales = _scales(block_amax(tiles), form.largest, form.scale_dtype, pow2=pow2)
    codes = untiled(tiles / per_tile(scales.float()), x.shape).clamp_(-form.largest, form.largest)
    data = form.encode(codes if form.element == "e4m3" else codes.round_())
    return Weights(name, data, scales, scheme=form.scheme)


def _scales(spans: Tensor, steps: float, dtype: torch.dtype, *, pow2: bool) -> Tensor:
    # CUDA divides by a Python number through its reciprocal, which can differ by one bit.
    scales = torch.where(spans > 0, spans / torch.full_like(spans, steps), 1.0)
    if pow2:
        fractions, exponents = torch.frexp(scales)
        scales = power_of_two(exponents - (fractions == 0.5).int())
    least = torch.finfo(dtype).tiny * torch.finfo(dtype).eps  # FP16 would round some to 0.
    return scales.to(dtype).clamp_min_(least)


def _with_zero_points(x: Tensor, form: WeightFormat, *, pow2: bool) -> Weights:
    """Spread each group's range, with 0 in it, over all sixteen nibbles."""
    groups = x.float().unflatten(1, (-1, form.block[1]))
    low, high = groups.amin(2).clamp_max(0), groups.amax(2).clamp_min(0)
    scales = _scales(high - low, INT4_TOP, form.scale_dtype, pow2=pow2)
    zeros = (-low / scales.float()).round_().clamp_(0, INT4_TOP)
    codes = (groups / scales.float()[..., None]).round_()
    return _from_groups(form, codes, zeros, scales)


def _from_groups(form: WeightFormat, codes: Tensor, zeros: Tensor, scales: Tensor) -> Weights:
    nibbles = (codes + zeros[..., None]).clamp_(0, INT4_TOP).flatten(1).byte()
    return Weights(form.name, pack_nibbles(nibbles), scales, None, zeros.byte(), form.scheme)


def from_codes(form: WeightFormat, codes: Tensor, scales: Tensor, generator: Generator) -> Weights:
    """Build a matrix of these codes, with these powers of two for its blocks' scales.

    A group's zero point is drawn from those that its codes leave room for.
    """
    if form.name == "bf16":
        return Weights(form.name, form.encode(codes * scales))
    if form.has_zero_points:
        groups = codes.unflatten(1, (-1, form.block[1]))
        least, most = -groups.amin(2).clamp_max(0), INT4_TOP - groups.amax(2).clamp_min(0)
        shares = torch.rand(least.shape, generator=generator, device=codes.device)
        zeros = (least + shares * (most - least)).round_()
        return _from_groups(form, groups, zeros, scales.to(form.scale_dtype))
    weights = Weights(form.name, form.encode(codes), scheme=form.scheme)
    if form.name == "mxfp4":
        return replace(weights, scales=(torch.frexp(scales).exponent + E8M0_BIAS - 1).byte())
    if form.name == "nvfp4":
        factor = scales.max() / 256  # As in a checkpoint, the largest scale is near E4M3's top.
        return replace(weights, scales=(scales / factor).to(form.scale_dtype), global_scales=factor)
    return replace(weights, scales=scales.to(form.scale_dtype))


def stacked(matrices: Iterable[Weights]) -> Weights:
    first, *_ = each = list(matrices)
    stacks: dict[str, Any] = {
        name: torch.stack([vars(weights)[name] for weights in each]) for name in first.named_tensors
    }
    return replace(first, **stacks)
