"""FlashAttention 3's MLA decode gives NaN if a page holds NaN after the sequence's last token.

python unused_slots.py, on Hopper. It needs only vLLM.
The kernel gives those slots a weight of zero, and zero times NaN is NaN.
These are DeepSeek-V3's heads and vLLM's default page. With 16 heads, or pages of 16, it is right.
"""

import importlib

import torch

PAGE, LENGTH, HEADS, LATENT, ROTARY = 64, 40, 128, 512, 64
attention = importlib.import_module("vllm.vllm_flash_attn").flash_attn_varlen_func
torch.set_default_device("cuda")
q = torch.randn(1, HEADS, LATENT + ROTARY, dtype=torch.bfloat16)
cache = torch.randn(1, PAGE, 1, LATENT + ROTARY, dtype=torch.bfloat16)

for left_over in (0.0, 1e30, float("nan")):
    cache[0, LENGTH:] = left_over
    output = attention(
        q=q[..., LATENT:],
        q_v=q[..., :LATENT],
        k=cache[..., LATENT:],
        v=cache[..., :LATENT],
        max_seqlen_q=1,
        cu_seqlens_q=torch.tensor([0, 1], dtype=torch.int32),
        max_seqlen_k=LENGTH,
        seqused_k=torch.tensor([LENGTH], dtype=torch.int32),
        block_table=torch.zeros(1, 1, dtype=torch.int32),
        causal=True,
        fa_version=3,
    )
    print(f"with {left_over} in the unused slots, the output's norm is {output.norm():.4g}")
