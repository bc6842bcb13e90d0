"""Two libraries split K among thread blocks, and add the parts in BF16, so small terms are lost.

python split_sums.py humming|sglang, on Hopper. It needs only that library.
Every weight is 1, so each output should be the sum of its row of activations.
"""

import importlib
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

M, N, K, GROUP = 8, 384, 4096, 128
EIGHT_ONES = 0x99999999 - (1 << 32)  # A code is its weight plus 8.
FOUR_FP8_ONES = 0x38383838


def humming(a: Tensor) -> Iterator[tuple[str, Tensor]]:
    layer_class = importlib.import_module("humming.layer").HummingLayer
    for config, ones in (
        ({"dtype": "uint4", "group_size": GROUP}, EIGHT_ONES),
        ({"dtype": "float8e4m3"}, FOUR_FP8_ONES),
    ):
        layer = layer_class(N, K, config, torch_dtype=a.dtype).cuda()
        layer.weight.fill_(ones)
        layer.weight_scale.fill_(1)
        layer.transform()
        yield f"{config['dtype']} by default", layer(a)
        invariant = layer(a, compute_config={"use_batch_invariant": True})
        yield f"{config['dtype']} with use_batch_invariant", invariant


def sglang(a: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Marlin's grouped product, with every token sent to one expert."""
    marlin = importlib.import_module("sglang.kernels.ops.moe.moe_wna16_marlin")
    types = importlib.import_module("sgl_kernel.scalar_type").scalar_types

    def integers(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    for label, is_atomic in (("as the expert layer calls it", True), ("without atomics", False)):
        found = marlin.moe_wna16_marlin_gemm(
            a,
            c_or_none=None,
            b_q_weight=integers([EIGHT_ONES]).repeat(1, K // 16, 2 * N),
            b_bias_or_none=None,
            b_scales=a.new_ones(1, K // GROUP, N),
            global_scale_or_none=None,
            b_zeros_or_none=None,
            g_idx_or_none=None,
            perm_or_none=None,
            workspace=integers([0] * 1024),
            sorted_token_ids=integers(list(range(M))),
            expert_ids=integers([0]),
            num_tokens_post_padded=integers([M]),
            topk_weights=torch.ones(M, 1, device="cuda"),
            moe_block_size=M,
            top_k=1,
            mul_topk_weights=False,
            is_ep=False,
            b_q_type=types.uint4b8,
            size_m=M,
            size_n=N,
            size_k=K,
            use_atomic_add=is_atomic,
            use_fp32_reduce=True,
        )
        yield label, found


torch.manual_seed(0)
activations = torch.randint(-1, 2, (M, K), device="cuda").bfloat16()
activations[:, :GROUP], activations[:, -GROUP:] = 32, -32
expected = activations.float().sum(dim=1, keepdim=True)
for how, output in {"humming": humming, "sglang": sglang}[sys.argv[1]](activations):
    errors = (output - expected).abs()
    print(f"{how}: {int(errors.count_nonzero())} of {M * N} are wrong, by up to {errors.max():g}")
