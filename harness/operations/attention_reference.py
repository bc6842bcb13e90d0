"""Attention's inputs, and its right answer."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from narrowbench.harness.formats.kv_cache import as_cached

# Tokens in a page. Each backend's own page size divides it. Page 0 is reserved, as in the engines.
PAGE = 128
# An MLA head is this wide before its keys are absorbed, beside its rotary part.
MLA_HEAD = 128
_SCORES_AT_ONCE = 1 << 26


@dataclass(frozen=True, kw_only=True)
class Sequences:
    """Every key and value that the sequences may ever have, and the pages that they lie in.

    A slot has one right value. So steps may come in any order, and each writes what is there.
    """

    keys: Tensor  # Sequences x whole pages of tokens x KV heads x D.
    values: Tensor  # In latent attention, a view of the keys.
    pages: Tensor  # Sequences x pages.
    cached: tuple[int, ...]  # The tokens of each that are in the cache before the first call.
    page_count: int  # Of the whole cache.
    unused: float = 0.0  # What every other slot holds.

    def slots(self, sequence: int, start: int, end: int) -> Tensor:
        places = torch.arange(start, end, device=self.pages.device)
        return self.pages[sequence, places // PAGE].long() * PAGE + places % PAGE

    def history(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Give the slots, keys and values to write into a zeroed cache before the first call."""
        for index, count in enumerate(self.cached):
            if count:
                yield (
                    self.slots(index, 0, count),
                    self.keys[index, :count],
                    self.values[index, :count],
                )
        if self.unused != 0:
            tails = (
                self.slots(i, count, self.keys.shape[1]) for i, count in enumerate(self.cached)
            )
            slots = torch.cat([torch.arange(PAGE, device=self.pages.device), *tails])
            keys, values = (
                x.new_full((len(slots), *x.shape[2:]), self.unused)
                for x in (self.keys, self.values)
            )
            yield slots, keys, values


@dataclass(frozen=True)
class Batch:
    """Which sequence each row of a step is, and its tokens with the new ones."""

    order: tuple[int, ...]
    lengths: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Layer:
    heads: int
    kv_format: str = "bf16"
    scales: tuple[float, float] = (1.0, 1.0)  # Of FP8 keys and values: each is stored over its own.
    window: int = 0
    sinks: Tensor | None = None  # For each head, a logit that joins the softmax but has no value.
    latent: int = 0


@dataclass(frozen=True, kw_only=True)
class AttentionInputs:
    # A row for each new token, with its heads side by side. Latent attention has no `v`.
    q: Tensor
    k: Tensor
    v: Tensor | None
    page_table: Tensor  # Sequences x pages, in int32.
    lengths: Tensor  # With the new tokens, in int32.
    sequences: Sequences
    layer: Layer

    @classmethod
    def of(cls, q: Tensor, batch: Batch, sequences: Sequences, layer: Layer) -> "AttentionInputs":
        new, order = len(q) // len(batch.order), list(batch.order)
        k, v = (
            torch.cat(
                [x[i, end - new : end] for i, end in zip(order, batch.lengths, strict=True)]
            ).flatten(1)
            for x in (sequences.keys, sequences.values)
        )
        lengths = torch.tensor(batch.lengths, dtype=torch.int32, device=q.device)
        table, v_or_none = sequences.pages[order], None if layer.latent else v
        return cls(
            q=q,
            k=k,
            v=v_or_none,
            page_table=table,
            lengths=lengths,
            sequences=sequences,
            layer=layer,
        )

    @property
    def new_tokens(self) -> int:
        """Count those of one sequence."""
        return len(self.q) // len(self.lengths)

    @property
    def is_decode(self) -> bool:
        return self.new_tokens == 1

    @property
    def kv_heads(self) -> int:
        return self.sequences.keys.shape[2]

    @property
    def head_dim(self) -> int:
        return self.sequences.keys.shape[3]

    @property
    def softmax_scale(self) -> float:
        latent = self.layer.latent
        return 1 / math.sqrt(self.head_dim - latent + MLA_HEAD if latent else self.head_dim)

    @property
    def step_operands(self) -> tuple[Tensor, ...]:
        """Give the operands that change with the query in every step."""
        return tuple(x for x in (self.k, self.v, self.page_table, self.lengths) if x is not None)

    @property
    def operands(self) -> tuple[Tensor, ...]:
        stored = (
            [self.sequences.keys]
            if self.layer.latent
            else [self.sequences.keys, self.sequences.values]
        )
        sinks = [] if self.layer.sinks is None else [self.layer.sinks]
        return self.q, *self.step_operands, *stored, self.sequences.pages, *sinks

    def new_slots(self) -> Tensor:
        """Give the slot of each new token, from the page table and the lengths as they are now."""
        back = torch.arange(-self.new_tokens, 0, device=self.q.device)
        places = self.lengths[:, None].long() + back
        return (self.page_table.gather(1, places // PAGE).long() * PAGE + places % PAGE).flatten()

    def page_table_of(self, size: int) -> Tensor:
        """Give the page table for smaller pages, of this many tokens."""
        parts = torch.arange(PAGE // size, dtype=torch.int32, device=self.q.device)
        return (self.page_table[..., None] * len(parts) + parts).flatten(1)

    def unquantised(self) -> "AttentionInputs":
        return replace(self, layer=replace(self.layer, kv_format="bf16", scales=(1.0, 1.0)))

    def answer(self, q: Tensor, batch: Batch) -> Tensor:
        """Attend in float64 to what the cache gives back. Each row is one head of one new token."""
        layer, outputs = self.layer, []
        queries = q.view(len(batch.order), self.new_tokens, self.kv_heads, -1, self.head_dim)
        for own, index, length in zip(queries, batch.order, batch.lengths, strict=True):
            keys, values = (
                as_cached(x[index, :length], layer.kv_format, scale).double()
                for x, scale in zip(
                    (self.sequences.keys, self.sequences.values), layer.scales, strict=True
                )
            )
            step = max(1, _SCORES_AT_ONCE // (layer.heads * length))
            for start in range(0, len(own), step):
                first = length - len(own) + start
                outputs.append(self._attend(own[start : start + step], keys, values, first))
        return torch.cat(outputs).flatten(0, 2)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, first: int) -> Tensor:
        """Attend for queries whose places in their sequence begin at `first`."""
        window, sinks, end = self.layer.window, self.layer.sinks, first + len(queries)
        start = max(0, first + 1 - window) if window else 0
        places = torch.arange(start, end, device=keys.device)
        back = places[first - start :, None] - places
        scores = torch.einsum(
            "qhgd,khd->hgqk", queries.double() * self.softmax_scale, keys[start:end]
        )
        scores.masked_fill_((back < 0) | (back >= (window or end)), -math.inf)
        totals = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            totals = totals.logaddexp(sinks.double().view(self.kv_heads, -1, 1, 1))
        return torch.einsum("hgqk,khd->qhgd", scores.sub_(totals).exp_(), values[start:end]).float()


def make_sequences(
    draw: Callable[[int, str], Tensor],
    size: tuple[int, int, int, int],
    latent: int,
    cached: list[int],
    order: Tensor,
) -> Sequences:
    """Lay out sequences of this size. `draw` gives so many tokens' "keys" or "values".

    `order` has a number for each page, by which the pages are shuffled.
    """
    count, tokens, *head = size
    keys = draw(count * tokens, "keys").view(count, tokens, *head)
    values = keys[..., :latent] if latent else draw(count * tokens, "values").view_as(keys)
    pages = (order.argsort(stable=True) + 1).int().view(count, -1)
    return Sequences(
        keys=keys, values=values, pages=pages, cached=tuple(cached), page_count=pages.numel() + 1
    )
