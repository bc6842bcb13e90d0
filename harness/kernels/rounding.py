"""Device functions that turn 16-bit values into E4M3 and E2M1 codes.

A run of values is a tuple of words, two values in each, that one thread holds.
"""

import triton
import triton.language as tl

from narrowbench.harness.kernels import packed
from narrowbench.harness.kernels.packed import bits_of, float_of, pick_bytes

_EXPONENT = tl.constexpr(0x7F800000)
# Times 2^-14, E2M1's values are FP16's, so a code is the top of an FP16's bits.
_SIX_IN_FP16 = tl.constexpr(6 * 2.0**-14)
# More than float32's errors in a scaled value, and less than `nvfp4.settle_ties` moves one.
_TIE_WIDTH = tl.constexpr(0.75 * 2.0**-20)


@triton.jit
def is_finite(size: tl.tensor) -> tl.tensor:
    """Tell whether a magnitude is finite, from its bits. They sort as magnitudes do, NaN last."""
    return size < _EXPONENT


@triton.jit
def largest_of(run: tl.tuple, fp16: tl.constexpr) -> tl.tensor:
    """Give the bits of a run's amax, as a float32."""
    sizes = run[0]
    for place in tl.static_range(1, len(run)):
        sizes = packed.larger_sizes(sizes, run[place], fp16)
    sizes = packed.larger_sizes(sizes, pick_bytes(sizes, sizes, 0x1032), fp16)
    return bits_of(packed.widen(sizes & 0x7FFF, True)) if fp16 else sizes & 0x7FFF0000


@triton.jit
def _e4m3_code(x: tl.tensor) -> tl.tensor:
    """Round to an E4M3 code in plain arithmetic.

    Adding a large power of two makes the float adder round to even at the right place, and leaves
    the number of steps in the sum's lowest bits.
    """
    size = tl.minimum(tl.abs(x), 448.0)
    binade = tl.maximum(bits_of(size) & _EXPONENT, 121 << 23)
    steps = bits_of(float_of(binade) * 2.0**20 + size)
    return (steps + (binade >> 20) - (121 << 3)) & 0x7F | bits_of(x) >> 24 & 0x80


@triton.jit
def e4m3_pair(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Give two E4M3 codes in 16 bits, rounded to nearest and saturated."""
    if tl.target_info.cuda_capability_geq(8, 9) and not packed.INTERPRETED:
        convert: tl.constexpr = "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;"
        pair = tl.inline_asm_elementwise(convert, "=h,r,r", [even, odd], tl.uint16, True, 1)
        return pair.to(tl.int32)
    return _e4m3_code(even) + (_e4m3_code(odd) << 8)


@triton.jit
def e4m3_words(run: tl.tuple, scaled: tl.constexpr, by: tl.tensor, fp16: tl.constexpr) -> tl.tuple:
    """Give the E4M3 codes of `scaled(value, by)`, four in each word."""
    words = ()
    for place in tl.static_range(0, len(run), 2):
        a, b = packed.widen_pair(run[place], fp16)
        c, d = packed.widen_pair(run[place + 1], fp16)
        low, high = e4m3_pair(scaled(a, by), scaled(b, by)), e4m3_pair(scaled(c, by), scaled(d, by))
        words += (low | high << 16,)
    return words


@triton.jit
def e4m3_value(code: tl.tensor) -> tl.tensor:
    """Decode an E4M3 code with no sign. NaN's code gives 480."""
    return float_of(code << 20) * 2.0**120


@triton.jit
def e2m1_words(
    run: tl.tuple, to_unit: tl.tensor, fp16: tl.constexpr, key: tl.tensor = None
) -> tl.tuple:
    """Give a run's E2M1 codes, eight in each word.

    A value times `to_unit` is its fraction of 6. With a `key`, rounding is stochastic. The counters
    from `key` on are used, one for four values.
    """
    words = ()
    for place in tl.static_range(0, len(run), 4):
        fours = ()
        for first in tl.static_range(place, place + 4, 2):
            noise = None if key is None else random_word(key + first // 2)
            fours += (_e2m1_four(run[first], run[first + 1], to_unit, fp16, noise),)
        words += (pick_bytes(fours[0], fours[1], 0x7531),)
    return words


@triton.jit
def _e2m1_four(
    first: tl.tensor, second: tl.tensor, to_unit: tl.tensor, fp16: tl.constexpr, noise: tl.tensor
) -> tl.tensor:
    """Give four codes, in bytes 1 and 3."""
    values, sizes = packed.widen_pair(first, fp16) + packed.widen_pair(second, fp16), ()
    for place in tl.static_range(4):
        sizes += (packed.saturated_size(values[place], to_unit),)
    above = _fixed_point(sizes, 1 + _TIE_WIDTH)
    if noise is None:
        # A tie rounds up from just above, and down from just below. The even code is the upper
        # one with its last bit cleared, unless the lower one has that bit too.
        below = _fixed_point(sizes, 1 - _TIE_WIDTH)
        up = pick_bytes(above[0], above[1], 0x7531) * 8 + 0x08080808
        down = pick_bytes(below[0], below[1], 0x7531) * 8 + 0x08080808
        codes = up & (down | 0x60606060)
    else:
        # Each value gets one of the 256 odd numbers below a step.
        low = above[0] + (noise & 0x01FE01FE | 0x00010001)
        high = above[1] + (pick_bytes(noise, noise, 0x0321) & 0x01FE01FE | 0x00010001)
        codes = pick_bytes(low, high, 0x7531) * 8
    signs = pick_bytes(first, second, 0x7531)
    # The product copies each byte's code into the byte above.
    return (codes & 0x70707070 | signs & -0x7F7F7F80) * 17


@triton.jit
def _fixed_point(sizes: tl.tuple, gain: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Give each of four sizes as an unrounded code, with nine bits after the point."""
    factor: tl.constexpr = _SIX_IN_FP16 * gain
    return (
        packed.truncated_fp16_pair(sizes[0] * factor, sizes[1] * factor),
        packed.truncated_fp16_pair(sizes[2] * factor, sizes[3] * factor),
    )


@triton.jit
def random_word(counter: tl.tensor) -> tl.tensor:
    word = counter.to(tl.uint32) * 0x9E3779B1
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return (word ^ (word >> 15)).to(tl.int32)
