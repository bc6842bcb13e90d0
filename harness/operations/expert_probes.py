"""Expert layers whose right answer is exact, however a kernel quantises between its products.

Each row of a weight picks one column. Tokens, weights, scales and routing weights are powers of
two, and the gate is so far from zero that the activation passes it or stops it whole. So every
value on the way is a power of two, and each output is a short sum of them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Generator, Tensor

from narrowbench.harness.formats.elements import E4M3
from narrowbench.harness.formats.weights import Weights, from_codes, stacked
from narrowbench.harness.judges import Judge
from narrowbench.harness.judges.dense import BoundedJudge
from narrowbench.harness.operations.draws import by_block, choices
from narrowbench.harness.operations.expert_reference import Experts, MoeInputs
from narrowbench.harness.operations.problem import InputChange, Probe, Problem
from narrowbench.harness.operations.product_probes import FLOAT32_LOSS
from narrowbench.harness.operations.routing import (
    Routing,
    at_random,
    halved_weights,
    with_exact_weights,
)
from narrowbench.harness.operations.weight_cache import cached_weights
from narrowbench.harness.records.caveats import Bound

_TOKEN = 8.0  # The least magnitude in a token.
_GATE, _UP = 32.0, 1.0  # The least of the first product's two outputs.
# In the first and the last block of a row, these columns hold terms that cancel. Each is 64 times a
# small one, so the sum climbs to 2^10 small terms, which BF16 cannot keep beside it. A scale of
# amax / 448 gives each term three more bits, and Hopper's FP8 sums have 13.
_BLOCK, _LARGE = 128, slice(16, 32)
_LARGE_TOKEN, _LARGE_WEIGHT = 16, 4
# Where the three activations differ most, and how far FP8 or FP4 may then round their value.
_BEND, _BEND_SLACK = -2.0, 2.0**-3
_BF16_STEPS, _NEGLIGIBLE = 256, 2.0**-14
# A scale of amax / 448 is rounded, so float32 leaves a little of the 2^11 terms that cancel.
_CANCELLING_TERMS = 2**11
_LEFT_BY_CANCELLING = _CANCELLING_TERMS * FLOAT32_LOSS
# Kimi K2's experts, more than a byte can number, and Qwen3-Next's top k.
_MANY_EXPERTS, _LARGE_TOP_K = 384, 10


@dataclass(frozen=True)
class _Recipe:
    factors: tuple[float, ...] = (1.0, 2.0)  # Of each block's scale, and of a token's values.
    gain: float = 1.0  # Of the tokens. The first weights undo it.
    output: float = 2.0**-4  # The least of the second weights.
    up: float = _UP  # The least of the up projection's outputs.
    total: float = 1.0  # Of a token's routing weights.
    cancels: bool = False
    bends: bool = False
    has_least_codes: bool = False  # Of INT4: -8, which our symmetric quantiser never gives.


@dataclass(frozen=True)
class ExpertProbes:
    timed: MoeInputs

    def probes(self) -> list[Probe]:
        usual, uniform = _Recipe(), _Recipe(factors=(1.0,))
        own, local = self.timed.routing, len(self.timed.experts)
        # Everything from the tokens to the output passes FP16's range, unless a clamp stops it.
        up = _UP if self.timed.experts.activation == "gpt-oss" else 2.0**10
        wide = _Recipe(gain=2.0**20, output=2.0**4, up=up)
        small = _Recipe(total=2.0**-12)
        if self.timed.x.dtype == torch.float16:  # As far as its own range goes.
            wide, small = _Recipe(gain=2.0**8), _Recipe(total=2.0**-4)
        integers = replace(uniform, has_least_codes=True)
        many = {"experts": _MANY_EXPERTS}
        return [
            Probe(
                "exact-layer",
                partial(self._make, usual, lambda: own),
                each="cell",
                is_repeated=True,
            ),
            Probe(
                "full-experts",
                partial(self._make, usual, lambda: self._among(range(local)[::-1], 0)),
            ),
            Probe(
                "empty-experts",
                partial(self._make, usual, lambda: self._among(range(1, local, 2), 1)),
            ),
            Probe("activation", partial(self._make, replace(uniform, bends=True), lambda: own)),
            Probe("scaled-routing", partial(self._make, _Recipe(total=2.0), lambda: own)),
            Probe("wide-scales", partial(self._make, wide, lambda: own)),
            Probe(
                "cancelling-sums", partial(self._make, replace(uniform, cancels=True), lambda: own)
            ),
            Probe("small-routing", partial(self._make, small, lambda: own)),
            Probe("new-routing", partial(self._rerouted, own.experts)),
            Probe(
                "foreign-slots",
                partial(self._rerouted, max(own.experts, 2 * local)),
                case={"ep_size": max(2, self.timed.ep_size)},
            ),
            Probe(
                "large-top-k",
                partial(self._with_many_experts, _LARGE_TOP_K),
                case=many | {"top_k": _LARGE_TOP_K},
            ),
            Probe(
                "many-experts",
                partial(self._with_many_experts, self.timed.top_k),
                case=many,
                instead_of="large-top-k",
            ),
            *(
                [Probe("least-codes", partial(self._make, integers, lambda: own))]
                if self.timed.experts.format == "int4"
                else []
            ),
        ]

    def _rerouted(self, experts: int, generator: Generator) -> Problem:
        """Make a layer whose first call fills every slot, and whose second has a new routing."""
        recipe, local = _Recipe(), len(self.timed.experts)
        problem = self._make(recipe, lambda: self._among(range(local), 1), generator)
        first: MoeInputs = problem.inputs

        def renew(generator: Generator) -> InputChange:
            drawn = at_random(len(first.x), first.top_k, experts, generator)
            routing = with_exact_weights(drawn, generator, recipe.total)
            inputs = MoeInputs(self._tokens(recipe, generator), routing, first.experts)
            return InputChange(inputs.x, _judge(inputs, recipe), first.routing.becoming(routing))

        return replace(problem, renew=renew)

    def _with_many_experts(self, top_k: int, generator: Generator) -> Problem:
        """Make a layer whose experts are drawn from a few, which is quicker than making each."""
        recipe, tokens = _Recipe(), len(self.timed.x)
        few = self._experts(recipe, generator)
        chosen = choices(range(len(few)), (_MANY_EXPERTS,), generator).long()
        routing = at_random(tokens, top_k, _MANY_EXPERTS * self.timed.ep_size, generator)
        return self._problem(recipe, few[chosen], routing, generator)

    def _among(self, preferred: range, turn: int) -> Routing:
        """Route only to these experts, as far as they go round. With no `turn`, to the first k."""
        own, top_k = self.timed.routing, self.timed.top_k
        others = [expert for expert in range(own.experts) if expert not in preferred]
        pool = own.ids.new_tensor([*preferred, *others][: max(top_k, len(preferred))])
        places = turn * torch.arange(len(own.ids))[:, None] + torch.arange(top_k)
        return replace(own, ids=pool[places % len(pool)])

    def _make(self, recipe: _Recipe, route: Callable[[], Routing], generator: Generator) -> Problem:
        like, seed = self.timed.experts, generator.initial_seed()
        key = recipe, like.w2.form, like.activation, like.w13.data.shape, seed, generator.device
        # The weights have their own stream, so that the tokens are the same if they were kept.
        own = Generator(generator.device).manual_seed(seed + 1)
        experts = cached_weights(key, like.w2.data.numel(), lambda: self._experts(recipe, own))
        return self._problem(recipe, experts, route(), generator)

    def _problem(
        self, recipe: _Recipe, experts: Experts, routing: Routing, generator: Generator
    ) -> Problem:
        routing = with_exact_weights(routing, generator, recipe.total)
        inputs = MoeInputs(self._tokens(recipe, generator), routing, experts)
        judge = _judge(inputs, recipe)
        return Problem(
            inputs=inputs,
            operands=inputs.operands,
            judge=judge,
            live_operand=inputs.x,
            draw=lambda generator: inputs.x,
            judge_of=lambda values: judge,
            within=partial(_judge, inputs, recipe),
        )

    def _tokens(self, recipe: _Recipe, generator: Generator) -> Tensor:
        size = self.timed.x.shape
        block = (1, _BLOCK if self.timed.experts.format == "fp8-block" else size[1])
        x = choices((-1, 0, 1, 1), size, generator) * by_block(
            recipe.factors, size, block, generator
        )
        if recipe.cancels or recipe.bends:
            x[:, 0] = 1
        for columns, _ in _large_columns(size[1], recipe):
            x[:, columns] = _LARGE_TOKEN
        x[2:3] = 0
        return (x * _TOKEN * recipe.gain).to(self.timed.x.dtype)

    def _experts(self, recipe: _Recipe, generator: Generator) -> Experts:
        like, k = self.timed.experts, self.timed.x.shape[1]
        n, count = like.width, len(like)
        w13 = stacked(self._first(recipe, generator) for _ in range(count))
        w2 = stacked(
            self._scaled(_picks(k, n, recipe, generator), recipe.output, recipe, generator)
            for _ in range(count)
        )
        largest = _TOKEN * recipe.gain * _LARGE_TOKEN, _GATE * recipe.up * _LARGE_TOKEN
        limits = E4M3.largest * largest[0] / 256, E4M3.largest * largest[1] / 256
        experts = Experts(w13, w2, like.activation, limits)
        if like.w13_bias is None:
            return experts
        # These cancel the 1 that gpt-oss adds, or hold a row at a clamp. No FP8 scale fits its -6.
        is_plain, is_fp8 = recipe.cancels or recipe.bends, like.format.startswith("fp8")
        gates = [0.0] if is_plain else [0.0, 0.0, 0.0, 256.0, -256.0]
        ups = [-1.0] if is_plain else [-1.0, -1.0, -1.0, 32.0, *([] if is_fp8 else [-32.0])]
        first = torch.cat([choices(values, (count, n), generator) for values in (gates, ups)], 1)
        second = choices([0] if recipe.bends else [-8, 0, 8], (count, k), generator) * recipe.output
        return replace(experts, w13_bias=first.bfloat16(), w2_bias=second.bfloat16())

    def _first(self, recipe: _Recipe, generator: Generator) -> Weights:
        n, k = self.timed.experts.width, self.timed.x.shape[1]
        picks = _picks(2 * n, k, recipe, generator)
        halves = picks.view(2, n, k)
        # Column 0 of every token is 1, so these rows give the same for all.
        for rows, _ in _large_columns(n, recipe):
            halves[:, rows] = 0
            halves[:, rows, 0] = _LARGE_WEIGHT
        if recipe.bends:
            halves[0] = 0
            halves[0, :, 0] = -1
        gate = -_BEND if recipe.bends else _GATE
        sizes = (
            picks.new_tensor([gate, recipe.up]).repeat_interleave(n)[:, None] / _TOKEN / recipe.gain
        )
        return self._scaled(picks, sizes, recipe, generator)

    def _scaled(
        self, picks: Tensor, sizes: Tensor | float, recipe: _Recipe, generator: Generator
    ) -> Weights:
        """Turn picks into weights in the layer's format.

        `sizes` is the value of a pick of 1, in each row.
        """
        form, (rows, columns) = self.timed.experts.w2.form, picks.shape
        down, across = form.block_in(rows, columns)
        # As in a checkpoint, the large picks get the largest code that is a power of two.
        unit = 2.0 ** math.floor(math.log2(form.largest)) / _LARGE_WEIGHT
        if recipe.has_least_codes:
            unit, picks = unit * _LARGE_WEIGHT, picks.where(picks >= 0, 2 * picks)
        by_row = picks.new_ones(rows, 1) * sizes
        by_scale = by_row.view(-1, down).amax(dim=1, keepdim=True)
        codes = picks * (unit * by_row / by_scale.repeat_interleave(down, dim=0))
        factors = choices(recipe.factors, (rows // down, columns // across), generator)
        weights = from_codes(form, codes, factors * by_scale / unit, generator)
        if weights.scales is None or weights.global_scales is None:
            return weights
        # The values stay, but the experts' global scales now differ.
        shift = choices(recipe.factors, (1,), generator)[0]
        scales = (weights.scales.float() / shift).to(weights.scales.dtype)
        return replace(weights, scales=scales, global_scales=weights.global_scales * shift)


def _large_columns(size: int, recipe: _Recipe) -> list[tuple[slice, int]]:
    last = (size // _BLOCK - 1) * _BLOCK
    if not recipe.cancels or last <= 0:
        return []
    return [(_LARGE, 1), (slice(last + _LARGE.start, last + _LARGE.stop), -1)]


def _picks(rows: int, columns: int, recipe: _Recipe, generator: Generator) -> Tensor:
    """Draw a matrix with a 1 or a -1 in each row, beside any terms that cancel."""
    places = torch.randint(columns, (rows, 1), generator=generator, device=generator.device)
    picks = torch.zeros(rows, columns, device=generator.device)
    picks.scatter_(1, places, choices((-1, 1, 1), (rows, 1), generator))
    for large, sign in _large_columns(columns, recipe):
        picks[:, large] = sign * _LARGE_WEIGHT
    return picks


def _judge(inputs: MoeInputs, recipe: _Recipe, bound: Bound | None = None) -> Judge:
    """Make the judge of a probe's layer.

    Where a sum's terms fit BF16 in any order, the answer is exact. Elsewhere each rounds.
    """
    reference, magnitudes = inputs.answer(inputs.x)
    gate = 1.0 if inputs.experts.activation == "gpt-oss" else _GATE
    term = gate * recipe.up * recipe.output * recipe.total
    unit = term * min(halved_weights(inputs.top_k))
    rounding = (magnitudes > _BF16_STEPS * unit) * (inputs.top_k / _BF16_STEPS)
    share = _BEND_SLACK if recipe.bends else rounding + _NEGLIGIBLE
    slack = magnitudes * share + unit * _NEGLIGIBLE + term * _LEFT_BY_CANCELLING * recipe.cancels
    if bound:
        slack += magnitudes * bound.of_terms * (_CANCELLING_TERMS if recipe.cancels else 1)
    return BoundedJudge.around(reference, slack, inputs.x.dtype)
