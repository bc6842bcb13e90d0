"""What a KV cache gives back for the keys and values that were written to it."""

import torch
from torch import Tensor

STORED_AS = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_LARGEST_CODES = {"int8_per_token_head": 127.0, "fp8_per_token_head": 448.0}
_LEAST_SCALE = 1e-6


def encode(x: Tensor, name: str, scale: float) -> Tensor:
    """Give the codes of a format that has one scale for the whole layer."""
    largest = torch.finfo(STORED_AS[name]).max
    return (x.float() / scale).clamp_(-largest, largest).to(STORED_AS[name])


def as_cached(x: Tensor, name: str, scale: float = 1.0) -> Tensor:
    """Give what is read back for these heads, in float32. An undecodable format keeps them."""
    if name in STORED_AS:
        return encode(x, name, scale).float() * scale
    wide = x.float()
    if not (largest := _LARGEST_CODES.get(name)):
        return wide
    scales = (wide.abs().amax(-1, keepdim=True) / largest).clamp_min(_LEAST_SCALE)
    codes = (wide / scales).clamp_(-largest, largest)
    rounded = codes.round_() if name.startswith("int8") else codes.to(torch.float8_e4m3fn).float()
    return rounded * scales
