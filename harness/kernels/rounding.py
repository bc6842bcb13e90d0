"""Device functions that turn float32 values into E4M3 and E2M1 codes."""

import triton
import triton.language as tl

_EXPONENT = tl.constexpr(0x7F800000)


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def larger_size(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.abs(x), tl.abs(y), propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def is_finite(size: tl.tensor) -> tl.tensor:
    """Of a magnitude's bits, which order as magnitudes do, with NaN last."""
    return size < _EXPONENT


@triton.jit
def widen(half: tl.tensor, fp16: tl.constexpr) -> tl.tensor:
    """Read the low 16 bits of each integer as FP16 or BF16."""
    if fp16:
        return half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return float_of(half.to(tl.int32) << 16)


@triton.jit
def widen_pairs(words: tl.tensor, fp16: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    high = widen(words >> 16, True) if fp16 else float_of(words & -0x10000)
    return widen(words, fp16), high


@triton.jit
def e4m3_code(x: tl.tensor) -> tl.tensor:
    """Round to nearest, saturating.

    Adding a large power of two makes the float adder round to even at the right place, and
    leaves the number of steps in the sum's lowest bits.
    """
    size = tl.minimum(tl.abs(x), 448.0)
    binade = tl.maximum(bits_of(size) & _EXPONENT, 121 << 23)
    steps = bits_of(float_of(binade) * 2.0**20 + size)
    return (steps + (binade >> 20) - (121 << 3)) & 0x7F | bits_of(x) >> 24 & 0x80


@triton.jit
def e4m3_pair(even: tl.tensor, odd: tl.tensor, native: tl.constexpr) -> tl.tensor:
    """Two codes in 16 bits. `native` uses the instruction that GPUs have from 8.9."""
    if native:
        convert: tl.constexpr = "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;"
        pair = tl.inline_asm_elementwise(convert, "=h,r,r", [even, odd], tl.uint16, True, 1)
        return pair.to(tl.int32)
    return e4m3_code(even) + (e4m3_code(odd) << 8)


@triton.jit
def _e2m1_size(x: tl.tensor, factor: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """The code rises with the magnitude along three straight lines.

    They are raised by 8, where float32 keeps 20 bits after the point. That brings a true tie back
    from the error of `factor`.
    """
    size = tl.abs(x)
    code = tl.minimum(size * (2 * factor) + 8, size * factor + 10)
    code = tl.minimum(code, tl.minimum(size * (0.5 * factor) + 12, 15.0))
    if noise is not None:
        code += noise
    return bits_of(code + (1.5 * 2**23 - 8)) - 0x4B400000


@triton.jit
def e2m1_pair(
    even: tl.tensor,
    odd: tl.tensor,
    factor: tl.tensor,
    signs: tl.tensor = None,
    even_noise: tl.tensor = None,
    odd_noise: tl.tensor = None,
) -> tl.tensor:
    """Two codes in a byte, of the values times `factor`. With noise, rounding is stochastic."""
    if signs is None:
        signs = bits_of(even) >> 28 & 8 | bits_of(odd) >> 24 & 0x80
    return _e2m1_size(even, factor, even_noise) + 16 * _e2m1_size(odd, factor, odd_noise) + signs


@triton.jit
def e2m1_signs(words: tl.tensor) -> tl.tensor:
    """One product moves both sign bits of two 16-bit values. Only the lowest byte is valid."""
    return tl.umulhi(
        (words & -0x7FFF8000).to(tl.uint32), tl.full(words.shape, 0x100100, tl.uint32)
    ).to(tl.int32)


@triton.jit
def e4m3_value(code: tl.tensor) -> tl.tensor:
    """Of a code with no sign. NaN's code gives 480."""
    return float_of(code << 20) * 2.0**120


@triton.jit
def random_word(counter: tl.tensor) -> tl.tensor:
    word = counter.to(tl.uint32) * 0x9E3779B1
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return (word ^ (word >> 15)).to(tl.int32)


@triton.jit
def noise_from(word: tl.tensor, byte: tl.constexpr) -> tl.tensor:
    """One of 256 values, evenly spread over (-1/2, 1/2)."""
    moved = word << (15 - 8 * byte) if byte < 2 else word >> (8 * byte - 15)
    return float_of(moved & 0x7F8000 | 0x3F804000) - 1.5
