from collections.abc import Callable

import torch
from torch import Tensor

import narrowbench


def _codes(values: Tensor) -> Tensor:
    size = values.abs().clamp_max(6.0)
    small, large = (size * 2.0).round(), (size / 2.0).round() + 4
    codes = torch.where(size < 2.0, small, torch.where(size < 4.0, size.round() + 2, large))
    return (codes + 8 * (values < 0)).to(torch.uint8)


def _swizzled(scales: Tensor) -> Tensor:
    rows, columns = scales.shape
    across = (columns + 3) // 4
    out = scales.new_zeros((rows + 127) // 128 * across * 512)
    r = torch.arange(rows, device=out.device)[:, None]
    c = torch.arange(columns, device=out.device)
    out[(r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scales
    return out.view(torch.float8_e4m3fn)


@narrowbench.kernel("nvfp4-quant", "planted/torch")
def kernel(x: Tensor, global_scale: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    def run() -> tuple[Tensor, Tensor]:
        blocks = x.to(torch.float32).unflatten(1, (-1, 16)) * global_scale
        scales = (blocks.abs().amax(2) / 6.0).clamp_max(448.0).to(torch.float8_e4m3fn)
        wide = scales.to(torch.float32)[:, :, None]
        codes = _codes(torch.where(wide > 0, blocks / wide, 0)).flatten(1)
        return codes[:, 0::2] + codes[:, 1::2] * 16, _swizzled(scales.view(torch.uint8))

    return run
