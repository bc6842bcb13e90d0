"""An expert layer's inputs, and its right answer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from narrowbench.harness.formats.weights import Weights
from narrowbench.harness.operations.routing import Routing

GPT_OSS_LIMIT, GPT_OSS_SLOPE = 7.0, 1.702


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

    def apply(self, expert: int, x: Tensor) -> Tensor:
        """In float64, with no rounding between the products."""
        first, second = (
            None if bias is None else bias[expert].double()
            for bias in (self.w13_bias, self.w2_bias)
        )
        gate_up = functional.linear(x.double(), self.w13[expert].dequantize().double(), first)
        hidden = ACTIVATIONS[self.activation](*gate_up.chunk(2, dim=1))
        return functional.linear(hidden, self.w2[expert].dequantize().double(), second)


@dataclass(frozen=True)
class MoeInputs:
    x: Tensor  # Tokens x K, in BF16.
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
        """The sum over each token's experts, and the sum of those terms' magnitudes."""
        order = self.routing.ids.flatten().argsort(stable=True)
        counts = self.routing.counts().tolist()
        tokens, weights = order // self.top_k, self.routing.weights.flatten()[order, None]
        total, magnitudes = (torch.zeros_like(x, dtype=torch.float32) for _ in range(2))
        shares = zip(range(len(self.experts)), tokens.split(counts), weights.split(counts))  # noqa: B905
        for expert, rows, factors in shares:
            if len(rows):
                terms = (self.experts.apply(expert, x[rows]) * factors).float()
                total.index_add_(0, rows, terms)
                magnitudes.index_add_(0, rows, terms.abs_())
        return total, magnitudes
