"""The formats of a KV cache, under the names that the engines' --kv-cache-dtype has for them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KvFormat:
    bits: float  # For each element of a key or a value, on average.
    extra_bytes: int = 0  # For each token and KV head, such as its scales.
    # If only its own kernel can decode it: the most error that the two may have together.
    total_limit: float | None = None

    def token_bytes(self, kv_heads: int, head_dim: int, *, is_latent: bool = False) -> int:
        """Give the bytes of one token in one layer. Latent attention keeps no values."""
        elements = head_dim if is_latent else 2 * head_dim
        return round(kv_heads * (elements * self.bits / 8 + self.extra_bytes))


KV_FORMATS = {
    "bf16": KvFormat(16),
    "fp8": KvFormat(8),
    "fp8_e5m2": KvFormat(8),
    "fp8_per_token_head": KvFormat(8, 8),
    "int8_per_token_head": KvFormat(8, 8),
    "int4_per_token_head": KvFormat(4, 8, 0.25),
    "nvfp4": KvFormat(4.5, 0, 0.25),
    "turboquant_k8v4": KvFormat(6, 4, 0.2),
    "turboquant_4bit_nc": KvFormat(4, 6, 0.25),
    "turboquant_k3v4_nc": KvFormat(3.5, 6, 0.35),
    "turboquant_3bit_nc": KvFormat(3, 6, 0.45),
}
