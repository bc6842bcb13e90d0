"""A kernel of your own: narrowbench run torch --suite fp8-quant --kernel my_kernel.py"""

from collections.abc import Callable

import torch
from torch import Tensor

import narrowbench


@narrowbench.kernel("fp8-quant", "mine/eager", multiples={"k": 128})
def quantise(x: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    blocks = x.unflatten(1, (-1, 128))  # Layouts are prepared here, outside the timed call.

    def run() -> tuple[Tensor, Tensor]:
        scales = blocks.abs().amax(dim=2, keepdim=True).float().clamp_min(1e-10) / 448
        data = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        return data.flatten(1), scales.flatten(1).T.contiguous().T

    return run
