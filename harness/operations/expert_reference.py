"""An expert layer's inputs, and its right answer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from narrowbench.harness.formats.weights import Weights
from narrowbench.harness.operations.routing import Routing

GPT_OSS_LIMIT, GPT_OSS_SLOPE = 7.0, 1.702
# Of the weights and activations that the reference holds in float64 at once.
_BATCH_ELEMENTS = 1 << 26


def _gpt_oss(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = gate.clamp_max(GPT_OSS_LIMIT), up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
    return (up + 1) * gate * torch.sigmoid(GPT_OSS_SLOPE * gate)


ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gpt-oss": _gpt_oss,
}


@dataclass(frozen=True)
class Experts:
    """One GPU's experts. Only gpt-oss's have biases."""

    w13: Weights  # Experts x 2N x K: the gate's rows, and then the up projection's.
    w2: Weights  # Experts x K x N.
    activation: str
    # Bounds on the inputs of the two products, from which a format with static scales gets them.
    input_limits: tuple[float, float]
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None

    def __len__(self) -> int:
        return len(self.w2.data)

    @property
    def format(self) -> str:
        return self.w2.format

    @property
    def width(self) -> int:
        return self.w13.data.shape[1] // 2

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        biases = (bias for bias in (self.w13_bias, self.w2_bias) if bias is not None)
        return *self.w13.tensors, *self.w2.tensors, *biases

    def __getitem__(self, chosen: Tensor) -> "Experts":
        biases = (None if bias is None else bias[chosen] for bias in (self.w13_bias, self.w2_bias))
        return Experts(
            self.w13[chosen], self.w2[chosen], self.activation, self.input_limits, *biases
        )

    def apply(self, x: Tensor) -> Tensor:
        """Run each expert on its own matrix of tokens, in float64 with no rounding on the way."""

        def product(rows: Tensor, weights: Weights, bias: Tensor | None) -> Tensor:
            result = rows @ weights.dequantize().double().mT
            return result if bias is None else result.add_(bias[:, None])

        gate_up = product(x.double(), self.w13, self.w13_bias)
        return product(
            ACTIVATIONS[self.activation](*gate_up.chunk(2, dim=2)), self.w2, self.w2_bias
        )


@dataclass(frozen=True)
class MoeInputs:
    x: Tensor  # Tokens x K, in BF16 or FP16.
    routing: Routing
    experts: Experts

    @property
    def ep_size(self) -> int:
        return self.routing.experts // len(self.experts)

    @property
    def top_k(self) -> int:
        return self.routing.ids.shape[1]

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return self.x, self.routing.ids, self.routing.weights, *self.experts.tensors

    def answer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Give the sum over each token's experts, and the sum of those terms' magnitudes."""
        order = self.routing.ids.flatten().argsort(stable=True)
        counts, weights = self.routing.counts()[: len(self.experts)], self.routing.weights.flatten()
        starts = counts.cumsum(0) - counts
        total, magnitudes = (torch.zeros_like(x, dtype=torch.float32) for _ in range(2))
        for chosen, most in self._batches(counts):
            # An expert with fewer tokens than the most gets the first slot again, with no weight.
            places = torch.arange(most, device=x.device)
            is_own = places < counts[chosen, None]
            slots = order[(starts[chosen, None] + places) * is_own]
            rows, factors = slots // self.top_k, weights[slots] * is_own
            terms = (
                self.experts[chosen].apply(x[rows]).mul_(factors[..., None]).float().flatten(0, 1)
            )
            total.index_add_(0, rows.flatten(), terms)
            magnitudes.index_add_(0, rows.flatten(), terms.abs_())
        return total, magnitudes

    def _batches(self, counts: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Give experts that have about as many tokens, with the largest of those numbers."""
        ordered, experts = counts.sort(descending=True, stable=True)
        sizes, start = ordered[ordered > 0].tolist(), 0
        n, k = self.experts.width, self.x.shape[1]
        while start < len(sizes):
            each = 3 * n * k + sizes[start] * (3 * n + 2 * k)
            end = min(len(sizes), start + max(1, _BATCH_ELEMENTS // each))
            yield experts[start:end], sizes[start]
            start = end
