"""Attention of new tokens over a paged KV cache, with the write of their keys and values."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Generator, Tensor

from narrowbench.harness.base.inputs import gaussian, hashed_vector, with_outliers
from narrowbench.harness.formats.elements import E4M3
from narrowbench.harness.formats.kv_cache import as_cached
from narrowbench.harness.formats.layouts import round_up
from narrowbench.harness.judges.accuracy import errors
from narrowbench.harness.judges.attention import SIXTEEN_BIT_LIMIT, AttentionJudge, limit_of
from narrowbench.harness.operations.attention_probes import AttentionProbes, next_step
from narrowbench.harness.operations.attention_reference import (
    PAGE,
    AttentionInputs,
    Batch,
    Layer,
    make_sequences,
)
from narrowbench.harness.operations.draws import normal_like
from narrowbench.harness.operations.operands import stored_matrix
from narrowbench.harness.operations.problem import InputChange, Problem
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.kv_formats import KV_FORMATS

_UNDECODABLE = "only its kernel can decode this format, so its kernel error includes the format's"
# Uneven lengths spread evenly from the whole context down to a quarter of it.
_SHORTEST, _GOLDEN = 0.25, (math.sqrt(5) - 1) / 2


def attention(case: Case, device: torch.device) -> Problem:
    inputs, batch = _timed_inputs(case, device)
    layer, form = inputs.layer, KV_FORMATS[inputs.layer.kv_format]
    reference = inputs.answer(inputs.q, batch)
    loss = None if form.total_limit else 0.0
    if layer.kv_format != "bf16" and not form.total_limit:
        loss = errors(reference, inputs.unquantised().answer(inputs.q, batch)).whole
    limit = limit_of(layer.kv_format)
    if case["inputs"] != "gaussian":
        limit *= _sharpness(inputs, batch, reference)
    if not inputs.is_decode:
        limit += 1.5 * (loss or 0)  # A prefill may read its own tokens before they are quantised.

    def judge_of(q: Tensor, step: Batch = batch, exact: Tensor | None = None) -> AttentionJudge:
        judge = AttentionJudge(
            inputs.answer(q, step) if exact is None else exact, layer.heads, limit
        )
        if case["inputs"] == "gaussian" or layer.kv_format not in ("fp8", "fp8_e5m2"):
            return judge
        # A real model has a few heads so sharp that this moves them far more than the rest.
        rounded = inputs.answer(as_cached(q, layer.kv_format), step)
        return replace(judge, of_rounding=errors(rounded, judge.reference))

    def renew(generator: Generator) -> InputChange:
        q, step = normal_like(inputs.q, generator), _other_batch(batch, inputs, generator)
        return next_step(inputs, q, step, judge_of(q, step))

    token_bytes = form.token_bytes(inputs.kv_heads, inputs.head_dim, is_latent=bool(layer.latent))
    read, pairs = _tokens_seen(batch, inputs.new_tokens, layer.window)
    needed = read * token_bytes + sum(x.nbytes for x in (inputs.q, *inputs.step_operands))
    is_quantised = layer.kv_format != "bf16"
    return Problem(
        inputs=inputs,
        operands=inputs.operands,
        judge=judge_of(inputs.q, batch, reference),
        live_operand=inputs.q,
        draw=partial(normal_like, inputs.q),
        judge_of=judge_of,
        renew=renew,
        probes=AttentionProbes(inputs).probes(),
        flops=2 * pairs * layer.heads * (inputs.head_dim + reference.shape[1]),
        unread_bytes=sum(x.nbytes for x in inputs.operands) - needed,
        math_dtype="fp8" if is_quantised else "bf16",
        format_error=loss,
        weight_bytes=inputs.sequences.page_count * PAGE * token_bytes if is_quantised else 0,
        probes_first=True,
        notes=(_UNDECODABLE,) if form.total_limit else (),
    )


def _timed_inputs(case: Case, device: torch.device) -> tuple[AttentionInputs, Batch]:
    m, new, context = (int(case[axis]) for axis in ("m", "q", "context"))
    heads, kv_heads, size = (int(case[axis]) for axis in ("heads", "kv_heads", "head_dim"))
    shortening = 1 - _SHORTEST if case.get("lengths") == "uneven" else 0
    lengths = [max(new, round(context * (1 - shortening * (i * _GOLDEN % 1)))) for i in range(m)]
    widths = {"queries": heads * size, "keys": kv_heads * size, "values": kv_heads * size}
    captured = stored_matrix(case, (context, sum(widths.values())), device)
    parts = (
        {}
        if captured is None
        else dict(zip(widths, captured.split(list(widths.values()), 1), strict=True))
    )

    def draw(tokens: int, name: str) -> Tensor:
        if parts:
            return torch.nn.functional.pad(parts[name], (0, 0, 0, tokens - context))
        has_outliers = case["inputs"] == "outliers" and name == "keys"
        return (with_outliers if has_outliers else gaussian)(tokens, widths[name], name, device)

    tokens, latent = round_up(context, PAGE), int(case.get("latent", 0))
    order = hashed_vector(m * tokens // PAGE, "pages", device)
    cached = [length - new for length in lengths]
    sequences = make_sequences(draw, (m, tokens, kv_heads, size), latent, cached, order)
    layer = Layer(
        heads=heads,
        kv_format=str(case.get("kv_format", "bf16")),
        window=int(case.get("window", 0)),
        # About as heavy as a window's keys together.
        sinks=gaussian(1, heads, "sinks", device)[0] + 4 if case.get("sinks") == "yes" else None,
        latent=latent,
    )
    if case.get("kv_scales") == "calibrated":
        keys, values = (
            x.abs().max().item() / E4M3.largest or 1.0 for x in (sequences.keys, sequences.values)
        )
        layer = replace(layer, scales=(keys, keys if latent else values))
    q = parts["queries"][-new:].contiguous() if parts else draw(m * new, "queries")
    batch = Batch(tuple(range(m)), tuple(lengths))
    return AttentionInputs.of(q, batch, sequences, layer), batch


def _sharpness(inputs: AttentionInputs, batch: Batch, reference: Tensor) -> float:
    """Give how many times more a rounded query costs here than with Gaussian keys."""
    rows, columns = inputs.q.shape
    noise = gaussian(rows, columns, "nudge", inputs.q.device).float()
    nudged = inputs.q.float() * (1 + SIXTEEN_BIT_LIMIT * noise)
    return max(1.0, errors(inputs.answer(nudged, batch), reference).whole / SIXTEEN_BIT_LIMIT)


def _other_batch(batch: Batch, inputs: AttentionInputs, generator: Generator) -> Batch:
    """Draw the sequences in another order, each up to a page shorter."""
    count, device = len(batch.order), generator.device
    order = torch.randperm(count, generator=generator, device=device).tolist()
    cuts = torch.randint(1, PAGE, (count,), generator=generator, device=device).tolist()
    lengths = (batch.lengths[index] - cut for index, cut in zip(order, cuts, strict=True))
    return Batch(tuple(order), tuple(max(inputs.new_tokens, length) for length in lengths))


def _tokens_seen(batch: Batch, new: int, window: int) -> tuple[int, int]:
    """Count the tokens that some query sees, and the pairs of a query and a token."""
    read = sum(min(length, window + new - 1) if window else length for length in batch.lengths)
    places = (place for length in batch.lengths for place in range(length - new + 1, length + 1))
    return read, sum(min(place, window or place) for place in places)
