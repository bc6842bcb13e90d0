"""Small attention problems, each built so that one kind of fault changes the answer grossly.

In most, keys and values are signs, and a query is a multiple of one key. Softmax then picks that
token alone, however coarse the cache's format is.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Generator, Tensor

from narrowbench.harness.formats.kv_cache import as_cached
from narrowbench.harness.formats.layouts import round_up
from narrowbench.harness.judges import Judge, Remarking
from narrowbench.harness.judges.attention import SIXTEEN_BIT_LIMIT, AttentionJudge, limit_of
from narrowbench.harness.operations.attention_reference import (
    PAGE,
    AttentionInputs,
    Batch,
    Layer,
    Sequences,
    make_sequences,
)
from narrowbench.harness.operations.draws import choices, normal
from narrowbench.harness.operations.problem import InputChange, Probe, Problem
from narrowbench.harness.records.kv_formats import KV_FORMATS

_MOST_NEW = 40
# Of the cached tokens: none, a page's first, its middle, and its last.
_HISTORIES = (2 * PAGE - 1, PAGE, PAGE + 37, 0)
_PICKED_LOGIT = 24  # At least. The other tokens' logits are a few units.
_CLEAR_LEAD = 0.35  # Of that logit, over every other token that is in sight.
_LONG_CONTEXT = 1 << 16
# The cache's elements that lie before the far pages. A CPU has no 32-bit offsets to try.
FAR_ELEMENTS = {"cuda": 1 << 31}
_IN_FP8 = "rounds the query or the probabilities to FP8"

# From a token's place and the generator: the place to pick, and a louder one that is out of sight.
_Aim = Callable[[Tensor, Generator], tuple[Tensor, Tensor | None]]


def next_step(inputs: AttentionInputs, q: Tensor, batch: Batch, judge: Judge) -> InputChange:
    """Give another step over the same cache."""
    step = AttentionInputs.of(q, batch, inputs.sequences, inputs.layer)
    return InputChange(q, judge, list(zip(inputs.step_operands, step.step_operands, strict=True)))


@dataclass(frozen=True)
class AttentionProbes:
    timed: AttentionInputs

    def probes(self) -> list[Probe]:
        layer, device = self.timed.layer, self.timed.q.device.type
        found = [
            Probe("last-token", partial(self._picking, _last_token), each="cell"),
            Probe("shuffled-pages", partial(self._picking, self._any_token), each="kernel"),
            Probe("cache-write", self._cache_write, each="kernel"),
            Probe(
                "unused-slots", partial(self._picking, _last_token, unused=math.nan), each="kernel"
            ),
            Probe("unequal-scales", self._unequal_scales, each="kernel"),
        ]
        if not layer.latent:  # Its values are its keys.
            found.append(Probe("large-values", self._large_values, each="kernel"))
        if layer.window:
            found.append(
                Probe("window-edge", partial(self._picking, self._window_edge), each="cell")
            )
        else:
            found.append(
                Probe("long-sums", self._long_sums, case={"m": 1, "context": _LONG_CONTEXT})
            )
        if layer.kv_format in ("fp8", "fp8_e5m2"):
            found.append(Probe("fp8-arithmetic", self._fp8_arithmetic, each="kernel"))
        if device in FAR_ELEMENTS:
            found.append(Probe("far-pages", self._far_pages, case={"m": len(_HISTORIES)}))
        return found

    @property
    def _new(self) -> int:
        return min(self.timed.new_tokens, _MOST_NEW)

    @property
    def _limit(self) -> float:
        return limit_of(self.timed.layer.kv_format)

    @property
    def _layer(self) -> Layer:
        return replace(self.timed.layer, scales=(1.0, 1.0))

    def _any_token(self, places: Tensor, generator: Generator) -> tuple[Tensor, None]:
        seen = (places + 1).clamp_max(self.timed.layer.window or _LONG_CONTEXT)
        shares = torch.rand(places.shape, generator=generator, device=places.device)
        return places - (shares * seen).long().minimum(seen - 1), None

    def _window_edge(self, places: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        oldest = places + 1 - self.timed.layer.window
        return oldest.clamp_min(0), oldest - 1

    def _sequences(
        self, draw: Callable[[tuple[int, int]], Tensor], cached: list[int], generator: Generator
    ) -> Sequences:
        """Make sequences with room for two steps, and for a token after them."""
        head = self.timed.kv_heads, self.timed.head_dim
        tokens = round_up(max(cached) + 2 * self._new + 1, PAGE)
        order = torch.rand(
            len(cached) * tokens // PAGE, generator=generator, device=generator.device
        )
        size, latent = (len(cached), tokens, *head), self.timed.layer.latent
        return make_sequences(
            lambda rows, _: draw((rows, math.prod(head))).bfloat16(), size, latent, cached, order
        )

    def _of_signs(self, generator: Generator) -> Sequences:
        # A long enough past, for a window to have an edge.
        past = round_up(min(self.timed.layer.window, _LONG_CONTEXT // 8), PAGE)
        cached = [count + past if count else 0 for count in _HISTORIES]
        return self._sequences(lambda size: choices((-1, 1), size, generator), cached, generator)

    def _batch(self, sequences: Sequences, steps: int = 1) -> Batch:
        lengths = tuple(count + steps * self._new for count in sequences.cached)
        return Batch(tuple(range(len(lengths))), lengths)

    def _queries(
        self, sequences: Sequences, batch: Batch, aim: _Aim, generator: Generator
    ) -> Tensor:
        keys, heads = sequences.keys, self.timed.layer.heads
        arange = partial(torch.arange, device=keys.device)
        places = torch.tensor(batch.lengths, device=keys.device)[:, None] + arange(-self._new, 0)
        picked, hidden = aim(places[..., None].expand(-1, -1, heads), generator)
        rows, own = arange(len(keys))[:, None, None], arange(heads) // (heads // keys.shape[2])
        q = keys[rows, picked, own]
        if hidden is not None:
            lured = q + 2 * keys[rows, hidden.clamp_min(0), own] * (hidden >= 0)[..., None]
            if KV_FORMATS[self.timed.layer.kv_format].total_limit:
                # The reference has exact keys here, so a near tie may rightly fall either way.
                is_clear = _lead(lured, keys[:, :, own], picked, hidden) >= _CLEAR_LEAD
                lured = lured.where(is_clear[..., None], q)
            q = lured
        logit = self.timed.head_dim * self.timed.softmax_scale
        return q.flatten(0, 1).flatten(1) * 2.0 ** math.ceil(math.log2(_PICKED_LOGIT / logit))

    def _picking(self, aim: _Aim, generator: Generator, unused: float = 0.0) -> Problem:
        return self._picking_in(replace(self._of_signs(generator), unused=unused), aim, generator)

    def _picking_in(self, sequences: Sequences, aim: _Aim, generator: Generator) -> Problem:
        q = self._queries(sequences, self._batch(sequences), aim, generator)
        return self._problem(q, sequences, self._layer, self._limit)

    def _cache_write(self, generator: Generator) -> Problem:
        """Make two steps, of which the second picks the tokens that the first had to write."""
        problem = self._picking(_last_token, generator)
        sequences = problem.inputs.sequences
        back = min(self._new, (self.timed.layer.window or PAGE) - 1)

        def renew(generator: Generator) -> InputChange:
            batch = self._batch(sequences, steps=2)
            q = self._queries(sequences, batch, lambda places, _: (places - back, None), generator)
            judge = AttentionJudge(problem.inputs.answer(q, batch), self._layer.heads, self._limit)
            return next_step(problem.inputs, q, batch, judge)

        return replace(problem, renew=renew)

    def _far_pages(self, generator: Generator) -> Problem:
        sequences = self._of_signs(generator)
        page_elements = PAGE * self.timed.kv_heads * self.timed.head_dim
        skipped = -(-FAR_ELEMENTS[generator.device.type] // page_elements)
        far = replace(
            sequences, pages=sequences.pages + skipped, page_count=sequences.page_count + skipped
        )
        return self._picking_in(far, self._any_token, generator)

    def _gaussian(
        self, layer: Layer, gain: float, generator: Generator
    ) -> tuple[Tensor, Sequences]:
        """Draw queries, and sequences that the cache holds without loss. `gain` is the values'."""
        # A first token's output is its value, which would outweigh every other row's error.
        cached = list(filter(None, _HISTORIES))
        sequences = self._sequences(lambda size: normal(size, generator), cached, generator)
        sequences.keys.copy_(as_cached(sequences.keys, layer.kv_format, layer.scales[0]))
        if not layer.latent:
            sequences.values.copy_(
                as_cached(sequences.values * gain, layer.kv_format, layer.scales[1])
            )
        size = len(cached) * self._new, self.timed.q.shape[1]
        return normal(size, generator).bfloat16(), sequences

    def _unequal_scales(self, generator: Generator) -> Problem:
        """Give an FP8 cache two scales, of which neither is 1."""
        layer = self._layer
        if layer.kv_format == "fp8":
            layer = replace(layer, scales=(0.125, 0.125 if layer.latent else 4.0))
        return self._problem(*self._gaussian(layer, 256, generator), layer, self._limit)

    def _large_values(self, generator: Generator) -> Problem:
        """Make outputs beyond E4M3's range, which a kernel's own FP8 buffer would clip."""
        sequences = self._of_signs(generator)
        sequences.values.mul_(1024)
        layer = replace(self._layer, scales=(1.0, 4.0 if self._layer.kv_format == "fp8" else 1.0))
        q = self._queries(sequences, self._batch(sequences), self._any_token, generator)
        return self._problem(q, sequences, layer, self._limit)

    def _fp8_arithmetic(self, generator: Generator) -> Problem:
        problem = self._problem(
            *self._gaussian(self._layer, 1, generator), self._layer, self._limit
        )
        assert isinstance(problem.judge, AttentionJudge)
        finer = replace(problem.judge, limit=2 * SIXTEEN_BIT_LIMIT)
        return replace(problem, judge=Remarking(problem.judge, finer, _IN_FP8))

    def _long_sums(self, generator: Generator) -> Problem:
        """Attend evenly to many positive values, so that the sum soon dwarfs each of them."""
        cached = [_LONG_CONTEXT - self._new]
        sequences = self._sequences(
            lambda size: choices((0.5, 1), size, generator), cached, generator
        )
        q = sequences.keys.new_zeros(self._new, self.timed.q.shape[1])
        limit = KV_FORMATS[self._layer.kv_format].total_limit or 2 * SIXTEEN_BIT_LIMIT
        return self._problem(q, sequences, self._layer, limit)

    def _problem(self, q: Tensor, sequences: Sequences, layer: Layer, limit: float) -> Problem:
        batch = self._batch(sequences)
        inputs = AttentionInputs.of(q, batch, sequences, layer)
        judge: Judge = AttentionJudge(inputs.answer(q, batch), layer.heads, limit)
        return Problem(
            inputs=inputs,
            operands=inputs.operands,
            judge=judge,
            live_operand=q,
            draw=lambda generator: q,
            judge_of=lambda values: judge,
        )


def _lead(q: Tensor, keys: Tensor, picked: Tensor, hidden: Tensor) -> Tensor:
    """Give each picked token's lead over all but the hidden one, as a share of a full match."""
    scores = torch.einsum("snhd,sthd->snht", q.float(), keys.float()) / q.shape[3]
    own = scores.gather(3, picked[..., None])[..., 0]
    left_out = torch.stack([picked, hidden.where(hidden >= 0, picked)], 3)
    return own - scores.scatter(3, left_out, -math.inf).amax(3)


def _last_token(places: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    return places, places + 1
