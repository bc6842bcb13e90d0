"""Attention kernels with faults that have been reported of real ones, and their honest twins."""

import math

import pytest
import torch

import narrowbench
from narrowbench.harness.adapters import Needs, Prepared
from narrowbench.harness.adapters.common.paged_cache import filled_caches, write_slots
from narrowbench.harness.adapters.torch.attention import emulated
from narrowbench.harness.judges import WrongResultError
from narrowbench.harness.judges.accuracy import Errors
from narrowbench.harness.judges.attention import AttentionJudge
from narrowbench.harness.measuring.measure import Measurer
from narrowbench.harness.operations import OPERATIONS, attention_probes
from narrowbench.harness.operations.attention_reference import Batch
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.results import METHODS, Measurement
from tests.harness.checking.subjects import assert_wrong

DECODE = {"m": 3, "q": 1, "context": 200, "heads": 4, "kv_heads": 2, "head_dim": 64}
AFTER_PREFIX = {"m": 2, "q": 8}
WINDOW, SINKS = {"window": 128}, {"sinks": "yes"}
LATENT = {"kv_heads": 1, "head_dim": 192, "latent": 128}
FP8 = {"kv_format": "fp8"}
# Stands for 2^31, which would take gigabytes.
OFFSET_LIMIT = 1 << 21


def measure(bench, adapter, **case):
    case = DECODE | {"kv_format": "bf16", "inputs": "gaussian"} | case
    cell = Cell(env="env", suite="attention", op="attention", case=case, impl="t/k")
    measurer = Measurer(bench, announce=lambda row: None, seed=1)
    return measurer.measure(Measurement.pending(cell, METHODS["cpu"], "run"), adapter)


def kernel(fault=None, rounding=None):
    """`rounding` is a type that the query and the probabilities pass through."""

    @narrowbench.kernel("attention", "test/kernel")
    def prepare(window, sinks, latent, **others):
        given = others | {"window": window, "sinks": sinks, "latent": latent}
        ahead = given["lengths"].clone(), given["page_table"].clone()

        def run():
            lengths = ahead[0] if fault == "lengths kept from capture" else given["lengths"]
            table = ahead[1] if fault == "page table kept from capture" else given["page_table"]
            rows = enumerate(zip(table, lengths.tolist(), strict=True))
            output = torch.cat([sequence(given, *row, i, fault, rounding) for i, row in rows])
            if fault == "output passes through FP8 unscaled":
                output = output.clamp(-448, 448).to(torch.float8_e4m3fn).float()
            if fault == "one head of one token":
                output[-1, -1] = output[-1, 0]
            return output.flatten(1).bfloat16()

        return run

    return prepare.narrowbench_adapter


def cached(given, name, pages, length, own, fault):
    """Write one sequence's new keys or values, and read all its pages."""
    cache, scale = given[f"{name}_cache"], given[f"{name}_scale"]
    page, head = cache.shape[1], cache.shape[2:]
    fresh = (given[name][own].float().view(-1, *head) / scale).clamp(
        -torch.finfo(cache.dtype).max, torch.finfo(cache.dtype).max
    )
    fresh = fresh.to(cache.dtype)
    if fault == "pages taken as contiguous":
        pages = pages.sort().values
    places = torch.arange(length - len(fresh), length)
    if fault != "new tokens are used, but not stored":
        slots = pages[places // page].long() * page + places % page
        cache.flatten(0, 1).view(torch.uint8)[slots] = fresh.view(torch.uint8)
    if fault == "offsets overflow":
        pages = pages % (OFFSET_LIMIT // cache[0].numel())
    read = cache.view(torch.uint8)[pages[: -(-length // page)]].view(cache.dtype).flatten(0, 1)
    read = read.float()
    read[places] = fresh.float()
    if fault == "scales dropped on reading":
        return read
    return read * (given["k_scale"] if fault == "the keys' scale for the values" else scale)


def sequence(given, pages, length, index, fault, rounding):
    new = len(given["q"]) // len(given["lengths"])
    own = slice(index * new, (index + 1) * new)
    keys = cached(given, "k", pages, length, own, fault)
    latent = given["latent"]
    values = keys[..., :latent] if latent else cached(given, "v", pages, length, own, fault)
    if fault not in ("unused slots get a weight of zero", "the last page is read whole"):
        keys, values = keys[:length], values[:length]
    q = given["q"][own].unflatten(1, (-1, keys.shape[2]))
    keys, values = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (keys, values))
    q = (q.to(rounding) if rounding else q).float()
    scores = torch.einsum("qhd,khd->qhk", q, keys) * given["softmax_scale"]

    first = 0 if fault == "causal mask from the top left" and new > 1 else length - new
    back = torch.arange(first, first + new)[:, None, None] - torch.arange(len(keys))
    is_seen = back >= (-128 if fault == "the last page is read whole" and new == 1 else 0)
    if window := given["window"]:
        edge = {"window a token short": -1, "window a token long": 1}.get(fault, 0)
        is_seen &= back < window + edge
    scores = scores.masked_fill(~is_seen, -math.inf)
    weights = (scores - (top := scores.amax(2, keepdim=True))).exp()
    total = weights.sum(2, keepdim=True)
    if given["sinks"] is not None and fault != "sinks dropped":
        total += (given["sinks"].float()[:, None] - top).exp()
    if rounding:
        weights = (weights * 256).to(rounding).float() / 256
    if fault != "sums in BF16":
        return torch.einsum("qhk,khd->qhd", weights, values) / total
    sums = torch.zeros(*q.shape[:2], values.shape[2], dtype=torch.bfloat16)
    for own_weights, own_values in zip(weights.split(128, 2), values.split(128), strict=True):
        sums += torch.einsum("qhk,khd->qhd", own_weights, own_values)
    return sums / total


def _named(fields):
    return "-".join(f"{name}={value}" for name, value in fields.items()) or "decode"


KINDS = [
    {},
    FP8,
    FP8 | {"kv_scales": "calibrated", "lengths": "uneven", "inputs": "outliers"},
    {"kv_format": "fp8_e5m2"},
    AFTER_PREFIX | FP8 | WINDOW | SINKS,
    {"q": 200} | SINKS,
    LATENT | FP8,
]


@pytest.mark.slow
@pytest.mark.parametrize("fields", KINDS, ids=_named)
@pytest.mark.parametrize("adapter", [kernel(), emulated], ids=["user", "emulated"])
def test_a_right_kernel_passes(bench, adapter, fields):
    row = measure(bench, adapter, **fields)
    assert (row.status, row.reason) == ("ok", None)
    assert row.kernel_error < 0.003
    assert not [note for note in row.notes if "FP8" in note or "probe" in note]


@pytest.mark.slow
def test_a_kernel_may_round_its_query_to_the_caches_fp8_and_is_noted(bench):
    row = measure(bench, kernel(rounding=torch.float8_e4m3fn), **FP8)
    assert (row.status, row.reason) == ("ok", None)
    assert "rounds the query or the probabilities to FP8" in row.notes


def test_one_sharp_head_may_move_as_far_as_rounding_its_query_moves_it():
    reference = torch.ones(400, 8)
    output = reference.clone()
    output[7] = 1.6
    with pytest.raises(WrongResultError, match="worst row"):
        AttentionJudge(reference, heads=1, limit=0.08)(output.bfloat16())
    lenient = AttentionJudge(reference, 1, 0.08, of_rounding=Errors(0.03, 0.6, 0.6))
    assert lenient(output.bfloat16()).row == pytest.approx(0.6, abs=0.01)
    output[7] = 2
    with pytest.raises(WrongResultError, match="worst row"):
        lenient(output.bfloat16())


def test_it_may_not_with_a_bf16_cache(bench):
    assert_wrong(measure(bench, kernel(rounding=torch.float8_e4m3fn)))


@pytest.mark.parametrize(
    ("fault", "fields", "probe"),
    [
        ("scales dropped on reading", FP8, "unequal-scales"),
        ("the keys' scale for the values", FP8, "unequal-scales"),
        ("output passes through FP8 unscaled", FP8, "large-values"),
        ("unused slots get a weight of zero", FP8, "unused-slots"),
        ("new tokens are used, but not stored", FP8, "cache-write"),
        ("window a token short", FP8 | {"window": 1024}, "window-edge"),
        ("window a token long", FP8 | {"window": 1024}, "window-edge"),
        ("window a token long", FP8 | WINDOW | {"context": 300, "m": 2}, "window-edge"),
        ("pages taken as contiguous", FP8, None),
        ("the last page is read whole", FP8 | {"context": 256}, None),
        ("lengths kept from capture", FP8, None),
        ("page table kept from capture", FP8, None),
        ("one head of one token", AFTER_PREFIX | FP8 | WINDOW, None),
        ("sinks dropped", FP8 | WINDOW | SINKS, None),
        pytest.param("causal mask from the top left", FP8, "cached-prefix", marks=pytest.mark.slow),
        pytest.param("sums in BF16", FP8, "long-sums", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_caught(bench, fault, fields, probe):
    row = measure(bench, kernel(fault), **fields)
    assert_wrong(row)
    assert probe in (None, row.probe), row.reason


def planned_decode(*, keeps_addresses):
    """An engine's decode, which reads the lengths from a buffer that its plan fills."""

    def prepare(inputs):
        caches, step = filled_caches(inputs), {"lengths": inputs.lengths.clone()}
        retired = []

        def plan():
            if keeps_addresses:
                step["lengths"].copy_(inputs.lengths)
            else:
                retired.append(step["lengths"])
                step["lengths"] = inputs.lengths.clone()

        def run():
            for cache, new in zip(caches, (inputs.k, inputs.v), strict=True):
                write_slots(cache, inputs.new_slots(), new.view(-1, *cache.shape[2:]))
            k, v = (x[inputs.page_table].flatten(1, 2).transpose(1, 2).float() for x in caches)
            is_seen = torch.arange(k.shape[2], device=k.device) < step["lengths"][:, None]
            k, v = (x.where(is_seen[:, None, :, None], 0) for x in (k, v))
            q = inputs.q.float().view(len(k), inputs.kv_heads, -1, inputs.head_dim)
            scores = (q @ k.mT * inputs.softmax_scale).where(is_seen[:, None, None], -math.inf)
            return (scores.softmax(3) @ v).flatten(1).bfloat16()

        return Prepared(run, plan=plan, captured=run)

    return Needs(values={"q": [1]})(prepare)


def test_a_plan_that_a_replayed_graph_does_not_see_is_caught(gpu_bench):
    assert measure(gpu_bench, planned_decode(keeps_addresses=True)).status == "ok"
    row = measure(gpu_bench, planned_decode(keeps_addresses=False))
    assert (row.status, row.probe) == ("wrong", "graph-replay")


@pytest.mark.slow
def test_offsets_that_overflow_are_caught(bench, monkeypatch):
    monkeypatch.setitem(attention_probes.FAR_ELEMENTS, "cpu", OFFSET_LIMIT)
    assert measure(bench, kernel(), **WINDOW).status == "ok"
    row = measure(bench, kernel("offsets overflow"), **WINDOW)
    assert (row.status, row.probe) == ("wrong", "far-pages")


def test_a_format_that_rounds_signs_is_not_given_near_ties():
    """A 3-bit cache moves a key by about a fifth."""
    case = DECODE | {"m": 1, "q": 40, "heads": 16, "kv_format": "turboquant_3bit_nc"}
    problem = OPERATIONS["attention"].build(case | {"inputs": "gaussian"}, torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    trial = problem.probes[0].make(generator)
    inputs, keys = trial.inputs, trial.inputs.sequences.keys
    keys += (0.2 * torch.randn(keys.shape, generator=generator)).bfloat16()
    batch = Batch(tuple(range(len(keys))), tuple(inputs.lengths.tolist()))
    errors = trial.judge(inputs.answer(inputs.q, batch).bfloat16().view(len(inputs.q), -1))
    assert errors.row < 0.3


@pytest.mark.parametrize("fields", [WINDOW, SINKS, LATENT], ids=_named)
def test_a_kernel_gets_only_the_kinds_of_layer_that_it_names(bench, fields):
    marked = narrowbench.kernel("attention", "test/plain")(lambda q: lambda: q)
    row = measure(bench, marked.narrowbench_adapter, **fields)
    assert (row.status, row.reason) == (
        "unsupported",
        f"needs to name the argument {[*fields][-1]}",
    )


@pytest.mark.parametrize("fields", [{}, AFTER_PREFIX | {"window": 50}, LATENT], ids=_named)
def test_the_reference_is_torchs_own_attention(fields):
    case = DECODE | {"kv_format": "bf16", "inputs": "gaussian"} | fields
    problem = OPERATIONS["attention"].build(case, torch.device("cpu"))
    inputs, new, context = problem.inputs, case["q"], case["context"]
    q = inputs.q.view(case["m"], new, case["heads"], -1)
    q, k, v = (
        x[:, :context].double().transpose(1, 2)
        for x in (q, inputs.sequences.keys, inputs.sequences.values)
    )
    mask = torch.ones(new, context, dtype=torch.bool).tril(context - new)
    mask = mask.triu(context - new + 1 - case.get("window", context))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, scale=inputs.softmax_scale, enable_gqa=True
    )
    torch.testing.assert_close(
        problem.judge.reference, expected.transpose(1, 2).flatten(0, 2).float()
    )


def test_a_fault_is_placed_by_the_outputs_row_and_its_head():
    reference = torch.ones(3 * 4, 8)
    output = reference.bfloat16().view(3, 32).clone()
    output[2, 8 + 5] = 9
    with pytest.raises(WrongResultError, match="row 2, head 1, column 5 is 9, and should be 1"):
        AttentionJudge(reference, heads=4, limit=0.01)(output)
