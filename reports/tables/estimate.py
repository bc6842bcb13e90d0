"""Estimates in words and tables. This imports no pandas, so that they come in under a second."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from narrowbench.harness.records.text import counted
from narrowbench.reports.analysis.estimate.calibration import Miss, StoredAdvice
from narrowbench.reports.analysis.estimate.findings import (
    TP_SIZES,
    Estimate,
    ModelEstimate,
    chosen,
)
from narrowbench.reports.tables.table import Table

_NOTABLE_WAIT, _WAITS = 1.1, "*"
_TIMES = ["Decode step, ms", "Prefill, ms", "Tokens a second"]


def screen(estimate: ModelEstimate) -> list[str | list[str] | Table]:
    traffic = estimate.traffic
    heading = (
        f"An estimate, not a measurement: {estimate.model} on the {estimate.gpu}, with "
        f"{traffic.prompt_tokens} tokens in and {traffic.output_tokens} out."
    )
    tables = [_servers(estimate), *_formats(estimate)]
    return [
        " ".join([heading, *_gpus_needed(estimate)]),
        *tables,
        *published([item for engine in estimate.engines for item in engine.advice]),
        [*wait_note(tables), *accuracy(estimate), *limits(estimate)],
    ]


def _gpus_needed(estimate: ModelEstimate) -> Iterator[str]:
    envs = defaultdict(list)
    for engine in estimate.engines:
        envs[_needs([x for x in engine.entries if x.is_default])].append(engine.env)
    for text, names in envs.items():
        yield f"It {text}." if len(envs) == 1 else f"In {_joined(names)}, it {text}."


def _needs(entries: list[Estimate]) -> str:
    most = {entry.smallest_tp_size: entry.users for entry in entries if entry.smallest_tp_size}
    sizes = [f"{counted(size, 'GPU')} for {counted(users, 'user')}" for size, users in most.items()]
    parts = [f"needs {_joined(sizes)}"] * bool(sizes)
    if too_many := [entry.users for entry in entries if not entry.smallest_tp_size]:
        users = counted(too_many[0], "user")
        parts.append(f"fits at no TP up to {TP_SIZES[-1]} for {users}")
    return ", but ".join(parts)


def _by_users(entries: Iterable[Estimate]) -> dict[int, list[Estimate]]:
    found = defaultdict(list)
    for entry in entries:
        found[entry.users].append(entry)
    return found


def _servers(estimate: ModelEstimate) -> Table:
    headers = ["Engine", "Users", "GPUs", "Weights, GiB", "Cache, GiB", "Room for, tokens", *_TIMES]
    rows = [
        [
            engine.env,
            *map(str, (x.users, x.tp_size)),
            *map(_gib, (x.weight_bytes, x.cache_bytes)),
            f"{x.cache_tokens:,}",
            *_times(x),
        ]
        for engine in estimate.engines
        for own in _by_users(x for x in engine.entries if x.is_default).values()
        for x in (own if estimate.has_given_sizes else [chosen(own)])
    ]
    firsts = [engine.entries[0] for engine in estimate.engines]
    kept = _joined([f"{x.env} keeps {_gib(x.reserve_bytes)}" for x in firsts])
    caption = (
        f"GPUs is the tensor-parallel (TP) size. Each has {_gib(firsts[0].memory_bytes)} GiB, of "
        f"which {kept} for itself. Cache is what these users need on each. A decode step gives "
        "every user one token, and a prefill reads one prompt; both are the GPU's time."
    )
    title = f"As it is ({firsts[0].format}), with each engine's default flags"
    return Table(title, headers, rows, range(1, len(headers)), caption, keys=2)


def _times(entry: Estimate) -> list[str]:
    if not entry.fits:
        return ["-", "-", "does not fit"]
    return [_ms(entry.decode_us), _ms(entry.prefill_us), _rate(entry)]


def _formats(estimate: ModelEstimate) -> list[Table]:
    engine, *others = estimate.engines
    default, by_format = engine.entries[0], defaultdict(list)
    for entry in engine.entries:
        by_format[entry.format, entry.kv_format].append(entry)
    usual = _by_users(by_format[default.format, default.kv_format])
    rates = [f"Tokens a second, {counted(users, 'user')}" for users in usual]

    def row(name: str, size: str, error: float | None, own: list[Estimate]) -> list[str]:
        entries = list(map(chosen, _by_users(own).values()))
        cells = (_against(entry, chosen(usual[entry.users])) for entry in entries)
        percent = "-" if error is None else f"{100 * error:.1f}"
        return [name + " (as it is)" * own[0].is_default, size, percent, *cells]

    weights = [
        row(format, _gib(own[0].weight_bytes * own[0].tp_size), own[0].weight_error, own)
        for (format, cache), own in by_format.items()
        if cache == default.kv_format
    ]
    caches = [
        row(cache, f"{own[0].cache_bytes / default.cache_bytes:.2f}x", own[0].cache_error, own)
        for (format, cache), own in by_format.items()
        if format == default.format
    ]
    captions = {
        "Weights": "Each needs a checkpoint in that format. The error is that of one layer's "
        "output, on Gaussian inputs; task accuracy is not measured.",
        "KV cache": "The engine's --kv-cache-dtype chooses it; SGLang calls fp8 fp8_e4m3."
        + " For another engine's formats, name it." * bool(others),
    }
    return [
        Table(
            f"{name} in other formats, in {engine.env}",
            ["Format", size, "Error, %", *rates],
            rows,
            range(1, 3 + len(rates)),
            captions[name],
            keys=1,
        )
        for name, size, rows in (("Weights", "GiB", weights), ("KV cache", "Size", caches))
        if len(rows) > 1
    ]


def _against(entry: Estimate, default: Estimate) -> str:
    if not entry.fits:
        return "does not fit"
    if entry is not default and default.fits and default.tp_size == entry.tp_size:
        gain = f" ({entry.tokens_per_second / default.tokens_per_second:.2f}x)"
    else:
        gain = ""
    is_plain = entry.tp_size == default.tp_size == 1
    return _rate(entry) + f" on {counted(entry.tp_size, 'GPU')}" * (not is_plain) + gain


def published(advice: list[StoredAdvice]) -> list[Table]:
    rows = [
        [x.command, "Real servers" if x.is_from_servers else "Lone layers only"] for x in advice
    ]
    caption = (
        "Advice from lone layers has not seen a whole step, so a server may have better flags."
    )
    caption *= not all(item.is_from_servers for item in advice)
    return [Table("Advice for this GPU", ["Command line", "Chosen on"], rows, (), caption)] * bool(
        rows
    )


def accuracy(estimate: ModelEstimate) -> Iterator[str]:
    for engine in estimate.engines:
        if not (found := engine.entries[0].accuracy):
            yield f"{engine.env}: the error of these estimates has not been measured."
            continue
        misses = {
            "decode steps": found.decode,
            "prefills": found.prefill,
            "tokens a second": found.tokens_per_second,
            "the cache's room": found.cache_tokens,
        }
        models = counted(len(found.models), "model")
        unchecked = [name for name, miss in misses.items() if not miss]
        yield (
            f"{engine.env}: on real servers of {models} on the {found.gpu}, each left out of the "
            "fit in turn, the estimate missed "
            f"{_joined([f'{name} by {_miss(x)}' for name, x in misses.items() if x])}."
            + f" It has not been checked so for {_joined(unchecked)}."
            * bool(unchecked)
        )
    if others := [x for x in estimate.engines if x.server_gpu != estimate.gpu]:
        yield (
            f"No server of {_joined([x.env for x in others])} has been measured on the "
            f"{estimate.gpu}, so the error here may be larger. An engine's own time and memory "
            f"are taken from the {others[0].server_gpu}."
        )


def _miss(miss: Miss) -> str:
    if miss.count == 1:
        return f"{miss.mean:.0%} in one case"
    return f"{miss.mean:.0%} on average ({miss.worst:.0%} at worst)"


def limits(estimate: ModelEstimate) -> Iterator[str]:
    engines = estimate.engines
    if borrowed := {kernel: gpu for x in engines for kernel, gpu in x.borrowed.items()}:
        yield (
            f"Measured only on the {_joined(sorted({*borrowed.values()}))}, and scaled to this "
            f"GPU's memory and arithmetic: {_joined(sorted(borrowed))}."
        )
    for (kernel, axis), (size, least, most) in {
        k: v for x in engines for k, v in x.far.items()
    }.items():
        measured = f"{least} to {most}" if least < most else f"only {most}"
        yield (
            f"Far outside what was measured, so the error may be larger: {kernel} with {axis} = "
            f"{size}, against {measured}."
        )
    for engine in (engine for engine in engines if engine.lacks_longest):
        yield (
            f"{engine.env}: the cache has no room for the model's longest sequence, of "
            f"{engine.lacks_longest:,} tokens, so give the server a shorter limit."
        )
    left_out = [*dict.fromkeys(part for engine in engines for part in engine.left_out)]
    yield f"Left out: {'; '.join([*left_out, 'prefix caching', 'speculative decoding'])}."


def wait_note(tables: list[Table]) -> list[str]:
    """Explain the mark on a rate, if these tables have one."""
    note = (
        f"A {_WAITS} marks a rate that is held back by over a tenth, as the GPU waits for the CPU "
        "in prefills. A faster CPU helps, and `narrowbench advise` tries flags that end the wait."
    )
    return [note] * any(_WAITS in cell for x in tables for row in x.rows for cell in row[1:])


def overview(estimates: list[ModelEstimate]) -> Table:
    """Tabulate several models as they are, for one GPU and one traffic."""
    headers = ["Model", "Engine", "Users", "GPUs", *_TIMES]
    rows = [
        [estimate.model, x.env, str(x.users), str(x.tp_size) if x.fits else "-", *_times(x)]
        for estimate in estimates
        for engine in estimate.engines
        for x in map(chosen, _by_users(x for x in engine.entries if x.is_default).values())
    ]
    traffic = estimates[0].traffic
    caption = (
        f"Estimates, not measurements, for {traffic.prompt_tokens} tokens in and "
        f"{traffic.output_tokens} out, with the default flags. Communication between GPUs is left "
        "out. `narrowbench estimate MODEL` takes other models, traffic and formats."
    )
    title = f"Whole servers on the {estimates[0].gpu}"
    return Table(title, headers, rows, range(2, len(headers)), caption)


def _joined(texts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f}"


def _ms(time_us: float) -> str:
    return f"{time_us / 1e3:,.{int(time_us < 1e5)}f}"


def _rate(entry: Estimate) -> str:
    """Write three digits, which is more than an estimate has."""
    return f"{float(f'{entry.tokens_per_second:.3g}'):,g}" + _WAITS * _waits(entry)


def _waits(entry: Estimate) -> bool:
    return entry.host_slowdown > _NOTABLE_WAIT
