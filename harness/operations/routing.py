"""Which experts each token goes to, and with what weight. All kernels get the same."""

import heapq
import json
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Generator, Tensor

from narrowbench.harness.base.inputs import uniform
from narrowbench.harness.operations.operands import STAGE
from narrowbench.harness.operations.problem import Writes
from narrowbench.harness.records.cells import UnmetNeedError
from narrowbench.harness.records.routing import BUILT_IN, SHARED, staged_counts

_WEIGHT_STEPS = 12


@dataclass(frozen=True)
class Routing:
    ids: Tensor  # Tokens x top_k, in int32. Those past this GPU's experts are other ranks'.
    weights: Tensor  # In float32. A token's add up to `total`.
    experts: int  # In the whole layer.
    total: float = 1.0
    has_shared_expert: bool = False

    def require_softmax(self) -> None:
        if self.total != 1:
            raise UnmetNeedError("routes by itself, so its weights always add up to 1")

    @cached_property
    def logits(self) -> Tensor:
        """Give logits for a kernel that routes by itself.

        Their top k, and its softmax, are this routing.
        """
        logits = self.weights.new_full((len(self.ids), self.experts), -64.0)
        return logits.scatter_(1, self.ids.long(), self.weights.log())

    def counts(self) -> Tensor:
        return self.ids.flatten().bincount(minlength=self.experts)

    def becoming(self, new: "Routing") -> Writes:
        """Give the writes that turn this routing into `new`, in place."""
        logits = [(self.logits, new.logits)] if new.experts == self.experts else []
        return [(self.ids, new.ids), (self.weights, new.weights), *logits]

    def with_tokens_shuffled(self, generator: Generator) -> "Routing":
        """Give each token another's experts. Every expert keeps its number of tokens."""
        order = torch.randperm(len(self.ids), generator=generator, device=generator.device)
        return replace(self, ids=self.ids[order], weights=self.weights[order])

    def redrawn(self, generator: Generator) -> "Routing":
        """Give a routing that is as uneven, but has other experts and weights for each token."""
        names = torch.randperm(self.experts, generator=generator, device=generator.device)
        ids = names[self.with_tokens_shuffled(generator).ids.long()].int()
        shares = torch.rand(self.ids.shape, generator=generator, device=generator.device) + 0.25
        return replace(self, ids=ids, weights=shares / shares.sum(dim=1, keepdim=True))


def choose(name: str, tokens: int, top_k: int, experts: int, device: torch.device) -> Tensor:
    """Choose each token's experts, by the named routing.

    With `skewed`, the expert of rank r is drawn in proportion to 1 / r.
    """
    if name == SHARED:
        routed = choose("uniform", tokens, top_k - 1, max(1, experts - 1), device)
        return torch.nn.functional.pad(routed, (0, 1), value=experts - 1)
    if name not in BUILT_IN:
        counts = json.loads(staged_counts(STAGE, name).read_bytes())
        # A probe's layer has fewer experts than the user's, and is skewed instead.
        if len(counts) == experts and sum(map(bool, counts)) >= top_k:
            return _dealt(_apportioned(counts, tokens, top_k), tokens, device)
    ranks = uniform(1, experts, "ranks", device).argsort(stable=True) + 1
    # Without replacement: the first k of exponential clocks, which run at these rates.
    waits = -(1 - uniform(tokens, experts, "routing", device)).log()
    waits = waits if name == "uniform" else waits * ranks
    return waits.argsort(dim=1, stable=True)[:, :top_k].int().contiguous()


def _apportioned(counts: list[int], tokens: int, top_k: int) -> list[int]:
    """Share the slots among the experts in proportion to their counts.

    This is Sainte-Laguë's rule, but no expert gets a token twice.
    """
    shares = [0] * len(counts)
    queue = sorted((-float(count), expert) for expert, count in enumerate(counts) if count)
    for _ in range(tokens * top_k):
        _, expert = heapq.heappop(queue)
        shares[expert] += 1
        if shares[expert] < tokens:
            heapq.heappush(queue, (-counts[expert] / (2 * shares[expert] + 1), expert))
    return shares


def _dealt(shares: list[int], tokens: int, device: torch.device) -> Tensor:
    """Deal the experts' slots round the tokens, as cards are, and then shuffle the tokens."""
    deck = torch.repeat_interleave(torch.tensor(shares, device=device))
    order = uniform(1, tokens, "tokens", device)[0].argsort(stable=True)
    return deck.view(-1, tokens).T[order].int().contiguous()


def at_random(tokens: int, top_k: int, experts: int, generator: Generator) -> Routing:
    """Draw a uniform routing from the check's seed, with equal weights."""
    order = torch.rand(tokens, experts, generator=generator, device=generator.device).argsort(1)
    ids = order[:, :top_k].int().contiguous()
    return Routing(ids, torch.full_like(ids, 1 / top_k, dtype=torch.float32), experts)


def timed_routing(
    name: str, tokens: int, top_k: int, experts: int, device: torch.device
) -> Routing:
    shares = (uniform(tokens, top_k, "weights", device) * _WEIGHT_STEPS).floor() + 4
    weights = (shares / shares.sum(dim=1, keepdim=True)).float()
    ids = choose(name, tokens, top_k, experts, device)
    return Routing(ids, weights, experts, has_shared_expert=name == SHARED)


def halved_weights(top_k: int) -> list[float]:
    """Give `top_k` powers of two that add up to 1, and that differ wherever they can."""
    weights = [1.0]
    while len(weights) < top_k:
        half = weights.pop(-1 if len(weights) == top_k - 1 else 0) / 2
        weights += [half, half]
    return weights


def with_exact_weights(routing: Routing, generator: Generator, total: float) -> Routing:
    order = torch.rand(routing.ids.shape, generator=generator, device=generator.device).argsort(1)
    weights = routing.weights.new_tensor(halved_weights(routing.ids.shape[1]))[order]
    return replace(routing, weights=weights * total, total=total)
