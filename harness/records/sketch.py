"""Residual sketches, which compare the outputs of kernels that never share a process.

A sketch folds (output - reference) / |reference| into a few randomly signed sums. The squared
distance between two sketches is an unbiased estimate of that between the two outputs, with a
standard deviation of about sqrt(2 / BUCKETS), or 9%.
"""

import base64
import binascii
import math
import struct
from collections.abc import Sequence

BUCKETS = 256
_LAYOUT = struct.Struct(f"<{BUCKETS}f")


def encode(sums: Sequence[float]) -> str:
    return base64.b64encode(_LAYOUT.pack(*sums)).decode("ascii")


def packed_bytes(sketch: str) -> bytes:
    packed = binascii.a2b_base64(sketch, strict_mode=True)
    if len(packed) != _LAYOUT.size:
        raise ValueError(f"a sketch has {_LAYOUT.size} bytes, not {len(packed)}")
    return packed


def decode(sketch: str) -> tuple[float, ...]:
    return _LAYOUT.unpack(packed_bytes(sketch))


def calc_diff(first: str, second: str) -> float:
    """Estimate |x - y|^2 / (|x|^2 + |y|^2) for two outputs that are close to the reference."""
    return math.dist(decode(first), decode(second)) ** 2 / 2
