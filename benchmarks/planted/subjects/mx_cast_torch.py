from collections.abc import Callable

import torch
from torch import Tensor

import narrowbench


def _cast(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.to(torch.float32).reshape(len(x), -1, 32)
    mantissa, exponent = torch.frexp(blocks.abs().amax(2, keepdim=True))
    exponent = (exponent - 9 + (mantissa > 0.875)).clamp_min(-127)
    values = blocks * torch.exp2(-exponent.to(torch.float32))
    data = values.clamp(-448.0, 448.0).to(torch.float8_e4m3fn)
    return data.flatten(1).contiguous(), (exponent + 127).flatten(1).to(torch.uint8).contiguous()


@narrowbench.kernel("mx-cast", "planted/torch", values={"mode": ["dim0_dim1_mxfp8_rceil"]})
def kernel(x: Tensor) -> Callable[[], list[tuple[Tensor, Tensor]]]:
    return lambda: [_cast(x), _cast(x.T)]
