"""Instructions on 32-bit words that hold two 16-bit values, or four bytes.

Triton's interpreter runs no PTX, so each has a twin in plain arithmetic. Tests on a GPU show that
both give the reference's bytes.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _ptx(text: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(text, "=r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(half: tl.tensor, fp16: tl.constexpr) -> tl.tensor:
    """Read the low 16 bits of each integer as FP16 or BF16."""
    if fp16:
        return half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return float_of(half.to(tl.int32) << 16)


@triton.jit
def widen_pair(word: tl.tensor, fp16: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    high = widen(word >> 16, True) if fp16 else float_of(word & -0x10000)
    return widen(word, fp16), high


@triton.jit
def pair_of(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return low.to(tl.int32) & 0xFFFF | high.to(tl.int32) << 16


@triton.jit
def pick_bytes(a: tl.tensor, b: tl.tensor, places: tl.constexpr) -> tl.tensor:
    """Build a word from bytes of `a` and `b`.

    Each hex digit of `places` names a byte: 0 to 3 of `a`, and 4 to 7 of `b`.
    """
    if not INTERPRETED:
        return _ptx(tl.constexpr(f"prmt.b32 $0, $1, $2, {places};"), a, b)
    word = tl.zeros_like(a)
    for byte in tl.static_range(4):
        source = b if places >> 4 * byte & 4 else a
        word |= (source >> 8 * (places >> 4 * byte & 3) & 0xFF) << 8 * byte
    return word


@triton.jit
def larger_sizes(a: tl.tensor, b: tl.tensor, fp16: tl.constexpr) -> tl.tensor:
    """Give the larger magnitude in each half, with any sign. NaN wins."""
    if INTERPRETED:
        low, high = (
            tl.maximum(a & 0x7FFF, b & 0x7FFF),
            tl.maximum(a >> 16 & 0x7FFF, b >> 16 & 0x7FFF),
        )
        return pair_of(low, high)
    kind: tl.constexpr = "f16x2" if fp16 else "bf16x2"
    if tl.target_info.cuda_capability_geq(8, 6):
        return _ptx(tl.constexpr(f"max.NaN.xorsign.abs.{kind} $0, $1, $2;"), a, b)
    return _ptx(tl.constexpr(f"max.NaN.{kind} $0, $1, $2;"), a & 0x7FFF7FFF, b & 0x7FFF7FFF)


@triton.jit
def fp16_products(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if not INTERPRETED:
        return _ptx("mul.f16x2 $0, $1, $2;", a, b)
    low, high = widen(a, True) * widen(b, True), widen(a >> 16, True) * widen(b >> 16, True)
    return pair_of(
        low.to(tl.float16).to(tl.int16, bitcast=True),
        high.to(tl.float16).to(tl.int16, bitcast=True),
    )


@triton.jit
def nearest_bf16(bits: tl.tensor) -> tl.tensor:
    """Round the bits of a finite float32 to the nearest BF16."""
    return bits + 0x7FFF + (bits >> 16 & 1) & -0x10000


@triton.jit
def bf16_pair(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Round two float32 values to nearest."""
    if not INTERPRETED:
        return _ptx("cvt.rn.bf16x2.f32 $0, $2, $1;", low, high)
    return pair_of(
        tl.where(low == low, nearest_bf16(bits_of(low)) >> 16, 0x7FFF),
        tl.where(high == high, nearest_bf16(bits_of(high)) >> 16, 0x7FFF),
    )


@triton.jit
def truncated_fp16_pair(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Round two float32 values, from 0 to 1, toward zero."""
    if not INTERPRETED:
        return _ptx("cvt.rz.f16x2.f32 $0, $2, $1;", low, high)
    return pair_of(_truncated_fp16(low), _truncated_fp16(high))


@triton.jit
def _truncated_fp16(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 2.0**-14, (x * 2.0**24).to(tl.int32), (bits_of(x) >> 13) - (112 << 10))


@triton.jit
def saturated_size(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Give |x| times a factor with no sign: at most 1, and 0 for NaN."""
    if not INTERPRETED:
        return float_of(_ptx("{.reg .f32 t; abs.f32 t, $1; mul.sat.f32 $0, t, $2;}", x, factor))
    product = tl.abs(x) * factor
    return tl.where(product == product, tl.minimum(product, 1.0), 0.0)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Give 1 / x, right to within the last bit."""
    if not INTERPRETED:
        return float_of(_ptx("rcp.approx.ftz.f32 $0, $1;", x, x))
    return 1 / x
