"""Run this with: narrowbench run torch --suite moe --kernel examples/expert_layer.py --quick"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu

import narrowbench


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """One FP8 matrix in float32. Each block of 128 x 128 has a scale."""
    return codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)


@narrowbench.kernel(
    "moe",
    "mine/loop",
    multiples={"n": 128, "k": 128},
    values={"format": ["fp8-block"], "activation": ["silu"]},
)
def expert_layer(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w13: Tensor,
    w13_scales: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
) -> Callable[[], Tensor]:
    def run() -> Tensor:
        # The routing changes between calls, so it is read here. The weights are decoded here
        # too, since a kernel that keeps a wider copy of them is not ranked.
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in topk_ids.unique().tolist():
            if expert >= len(w13):
                continue  # It is on another GPU.
            tokens, slots = torch.where(topk_ids == expert)
            hidden = x[tokens].float() @ decode(w13[expert], w13_scales[expert]).T
            gate, up = hidden.chunk(2, dim=1)
            y = (silu(gate) * up) @ decode(w2[expert], w2_scales[expert]).T
            out.index_add_(0, tokens, y * topk_weights[tokens, slots, None])
        return out.to(x.dtype)

    return run
