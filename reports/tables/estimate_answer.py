"""The sentences that open an estimate: how many GPUs, and whether to quantise."""

from collections import defaultdict
from collections.abc import Iterator

from narrowbench.harness.records.text import counted
from narrowbench.reports.analysis.estimate.findings import (
    TP_SIZES,
    Estimate,
    ModelEstimate,
    by_formats,
    by_users,
    chosen,
    gains,
)

# The most usual FP8 checkpoints have it, and it needs no calibration data.
_USUAL_QUANTISATION = "fp8-channel"
_TIGHT = 0.02  # Of a GPU's memory. An engine's reserve is known to about that.
_GPUS_IN_A_NODE = 8


def answer(estimate: ModelEstimate) -> list[str]:
    traffic = estimate.traffic
    heading = (
        f"An estimate, not a measurement: {estimate.model} on the {estimate.gpu}, with "
        f"{traffic.prompt_tokens} tokens in and {traffic.output_tokens} out."
    )
    return [
        heading,
        " ".join([*gpus_needed(estimate), *_communication(estimate), *_other_formats(estimate)]),
    ]


def memory_needed(estimate: ModelEstimate) -> str:
    """Say what one GPU would have to hold. The estimate is at TP 1."""
    entries = estimate.engines[0].entries
    caches = [f"{gib(x.cache_bytes)} for {counted(x.users, 'user')}" for x in entries]
    return (
        f"On any GPU, the weights of {estimate.model} take {gib(entries[0].weight_bytes)} GiB, "
        f"and the cache for this traffic {joined(caches)}. The engine keeps a few GiB for itself."
    )


def gpus_needed(estimate: ModelEstimate) -> Iterator[str]:
    envs, tight = defaultdict(list), []
    for engine in estimate.engines:
        envs[_needs(engine.defaults)].append(engine.env)
        shown = map(chosen, by_users(engine.defaults).values())
        tight += [x for x in shown if 0 <= _spare_bytes(x) < _TIGHT * x.memory_bytes][:1]
    for text, names in envs.items():
        yield f"It {text}." if len(envs) == 1 else f"In {joined(names)}, it {text}."
    for entry in tight:
        yield (
            f"For {counted(entry.users, 'user')} in {entry.env}, it only just fits, with "
            f"{gib(_spare_bytes(entry))} GiB to spare."
        )


def _spare_bytes(entry: Estimate) -> int:
    return entry.memory_bytes - entry.weight_bytes - entry.reserve_bytes - entry.cache_bytes


def _communication(estimate: ModelEstimate) -> Iterator[str]:
    most = max(x.tp_size for engine in estimate.engines for x in engine.defaults)
    if most > 1:
        yield "On several GPUs it will be slower than this, which leaves out their communication."
    if most > _GPUS_IN_A_NODE:
        yield f"Over {_GPUS_IN_A_NODE} GPUs usually span nodes, where that costs far more."


def _needs(entries: list[Estimate]) -> str:
    users = defaultdict(list)
    for entry in entries:
        users[entry.smallest_tp_size].append(entry.users)
    sizes = [
        f"{counted(size, 'GPU')} for {f'{own[0]} to ' * (own[0] < own[-1])}"
        f"{counted(own[-1], 'user')}"
        for size, own in users.items()
        if size
    ]
    parts = [f"needs {joined(sizes)}"] * bool(sizes)
    if None in users:
        too_many = counted(users[None][0], "user")
        parts.append(f"has no room for {too_many} in one server of up to {TP_SIZES[-1]} GPUs")
    return ", but ".join(parts)


def _other_formats(estimate: ModelEstimate) -> Iterator[str]:
    """Say what an FP8 cache and FP8 weights would change, in the first engine."""
    engine = estimate.engines[0]
    default, found = engine.entries[0], by_formats(engine.entries)
    usual = found[default.format, default.kv_format]
    if any(map(_needs_fewer, cached := found.get((default.format, "fp8"), []), usual)):
        yield f"With an FP8 cache in {engine.env}, it {_needs(_fitting(cached))}."
    if default.format != "bf16" or not (own := found.get((_USUAL_QUANTISATION, default.kv_format))):
        return
    ratios = [min(both) for both in map(gains, own, usual) if both]
    changes = [_needs(_fitting(own))] * any(map(_needs_fewer, own, usual))
    if ratios:
        ends = " to ".join(dict.fromkeys(f"{end(ratios):.1f}" for end in (min, max)))
        sizes = {x.tp_size for x in usual if x.fits}
        place = f"at TP {' and '.join(map(str, sorted(sizes)))}"
        place = place if estimate.has_given_sizes else "on as many GPUs"
        changes.append(f"gives {ends} times the tokens a second {place}")
    if changes:
        yield (
            f"Quantised to {_USUAL_QUANTISATION}, the most usual kind of FP8, in {engine.env} it "
            f"{', and '.join(changes)}."
        )


def _fitting(entries: list[Estimate]) -> list[Estimate]:
    return [entry for entry in entries if entry.smallest_tp_size]


def _needs_fewer(entry: Estimate, default: Estimate) -> bool:
    new, old = entry.smallest_tp_size, default.smallest_tp_size
    return new is not None and (old is None or new < old)


def joined(texts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def gib(size: float) -> str:
    return f"{size / 2**30:.1f}"
