"""Estimates in words and tables. This imports no pandas, so that they come in under a second."""

from collections.abc import Iterator

from narrowbench.harness.records.text import counted
from narrowbench.reports.analysis.estimate.calibration import Miss, StoredAdvice
from narrowbench.reports.analysis.estimate.findings import (
    NOTABLE_WAIT,
    USUAL_CACHES,
    EngineEstimate,
    Estimate,
    ModelEstimate,
    by_formats,
    by_users,
    chosen,
    gains,
)
from narrowbench.reports.results.names import is_in
from narrowbench.reports.tables.estimate_answer import answer, gib, joined
from narrowbench.reports.tables.table import Table

_WAITS, _WITH_NO_WAIT = "*", ", or "
# No server with a shorter decode step has been measured.
_SHORT_STEP_US = 2000
_WEIGHTS_CAPTION = (
    "Each needs a checkpoint in that format: FP8-dynamic is fp8-channel, Qwen's and DeepSeek's own "
    "FP8 is fp8-block, FP8 with one scale for a matrix is fp8-tensor, W8A8 is int8-channel, and "
    "AWQ and GPTQ are int4. The error is one layer's, against unquantised weights, so widening a "
    "quantised checkpoint does not lower it. It is for Gaussian inputs, without the outliers that "
    "cost INT8 and fp8-tensor most. Task accuracy is not measured."
)
_TIMES = ["Decode step, ms", "Prefill, ms", "Tokens a second"]


def screen(estimate: ModelEstimate) -> list[str | list[str] | Table]:
    tables = [_servers(estimate), *_formats(estimate)]
    return [
        *answer(estimate),
        *tables,
        *published([item for engine in estimate.engines for item in engine.advice]),
        [*wait_note(tables), *accuracy(estimate), *limits(estimate)],
    ]


def _servers(estimate: ModelEstimate) -> Table:
    headers = ["Engine", "Users", "GPUs", "Weights, GiB", "Cache, GiB", "Room for, users", *_TIMES]
    shown = [
        x
        for engine in estimate.engines
        for own in by_users(engine.defaults).values()
        for x in (own if estimate.has_given_sizes else [chosen(own)])
    ]
    rows = [
        [x.env, str(x.users), *_memory(x, is_asked=estimate.has_given_sizes), *_times(x)]
        for x in shown
    ]
    firsts = [next(x for x in shown if x.env == engine.env) for engine in estimate.engines]
    kept = joined([f"{x.env} keeps {gib(x.reserve_bytes)}" for x in firsts])
    caption = (
        f"GPUs is the tensor-parallel (TP) size. Each has {gib(firsts[0].memory_bytes)} GiB, of "
        f"which {kept} for itself. Cache is what these users need on each. A decode step gives "
        "every user one token, and a prefill reads one prompt; both are the GPU's time. Tokens "
        "a second is all users' output together, and includes the time to read their prompts."
    )
    if any(x.ep_size > 1 for x in shown):
        caption += " EP marks expert parallelism, which that TP size needs to keep experts whole."
    title = f"As it is ({firsts[0].format}), with each engine's default flags"
    return Table(title, headers, rows, range(1, len(headers)), caption, keys=2)


def _memory(entry: Estimate, *, is_asked: bool) -> list[str]:
    if not (entry.fits or is_asked):
        return ["-"] * 4
    sizes = map(gib, (entry.weight_bytes, entry.cache_bytes))
    return [f"{entry.tp_size}{' (EP)' * (entry.ep_size > 1)}", *sizes, f"{entry.cache_users:,}"]


def _times(entry: Estimate) -> list[str]:
    if not entry.fits:
        return ["-", "-", "does not fit"]
    return [_ms(entry.decode_us), _ms(entry.prefill_us), _rate(entry)]


def _formats(estimate: ModelEstimate) -> list[Table]:
    engine, *others = estimate.engines
    default, found = engine.entries[0], by_formats(engine.entries)
    usual = found[default.format, default.kv_format]
    rates = [f"Tokens a second, {counted(entry.users, 'user')}" for entry in usual]

    def row(name: str, size: str, error: float | None, own: list[Estimate]) -> list[str]:
        percent = "-" if error is None else f"{100 * error:.1f}"
        return [name + " (as it is)" * own[0].is_default, size, percent, *map(_against, own, usual)]

    weights = [
        row(x.format, gib(_first(engine, x).weight_bytes * default.tp_size), x.weight_error, own)
        for own in found.values()
        if (x := own[0]).kv_format == default.kv_format
    ]
    every = {cache: own for (format, cache), own in found.items() if format == default.format}
    plain = [every[cache] for cache in USUAL_CACHES if cache in every]
    caches = [
        row(
            x.kv_format,
            f"{_first(engine, x).cache_bytes / default.cache_bytes:.2f}x",
            x.cache_error,
            own,
        )
        for own in every.values()
        if (x := own[0]).kv_format in USUAL_CACHES or any(map(_is_best, own, *plain))
    ]
    cache_caption = "The engine's --kv-cache-dtype chooses it; SGLang calls fp8 fp8_e4m3."
    if hidden := len(every) - len(caches):
        rest = counted(hidden, "other format is", "other formats are")
        cache_caption += f" {rest} no faster, on no fewer GPUs; --format json has all."
    cache_caption += " For another engine's formats, name it." * bool(others)
    captions = {"Weights": _WEIGHTS_CAPTION, "KV cache": cache_caption}
    return [
        Table(
            f"{name} in other formats, in {engine.env}"
            + ", on the fewest of those GPUs that fit" * estimate.has_given_sizes,
            ["Format", size, "Error, %", *rates],
            rows,
            range(1, 3 + len(rates)),
            captions[name],
            keys=1,
        )
        for name, size, rows in (("Weights", "GiB", weights), ("KV cache", "Size", caches))
        if len(rows) > 1
    ]


def _first(engine: EngineEstimate, entry: Estimate) -> Estimate:
    """Give the first entry in the same formats. All such have one TP size, so they compare."""
    formats = entry.format, entry.kv_format
    return next(x for x in engine.entries if (x.format, x.kv_format) == formats)


def _is_best(entry: Estimate, *rivals: Estimate) -> bool:
    """Tell whether it fits on fewer GPUs than these, or is faster on as many."""
    own, *others = ((x.fits, -x.tp_size, x.tokens_per_second) for x in (entry, *rivals))
    return entry.fits and own > max(others)


def _against(entry: Estimate, default: Estimate) -> str:
    if not entry.fits:
        return "does not fit"
    ratios = [] if entry is default else [f"{x:.2f}x" for x in gains(entry, default)]
    gain = f" ({_WITH_NO_WAIT.join(ratios)})" * bool(ratios)
    is_plain = entry.tp_size == default.tp_size == 1
    return _rate(entry) + f" on {counted(entry.tp_size, 'GPU')}" * (not is_plain) + gain


def published(advice: list[StoredAdvice]) -> list[Table]:
    def source(item: StoredAdvice) -> str:
        doubt = "; the gain was within the noise" * item.is_within_noise
        return f"Real servers{doubt}" if item.is_from_servers else "Lone layers only"

    rows = []
    for item in advice:
        rows.append([item.command, source(item)])
        if item.lossy_command:
            rows.append([item.lossy_command, "Real servers; faster, but lossy"])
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
            "room in the cache": found.cache_tokens,
        }
        models = counted(len(found.models), "model")
        checked = [f"{name} by {_miss(x, found.models)}" for name, x in misses.items() if x]
        unchecked = [name for name, miss in misses.items() if not miss]
        yield (
            f"{engine.env}: for {models} left out of the fit, on the {found.gpu}, the estimate "
            f"missed a real server's {joined(checked)}."
            + f" It has not been checked so for {joined(unchecked)}."
            * bool(unchecked)
        )
    if others := [x for x in estimate.engines if x.server_gpu != estimate.gpu]:
        yield (
            f"No server of {joined([x.env for x in others])} has been measured on the "
            f"{estimate.gpu}, so the error here may be larger. An engine's own time and memory "
            f"are taken from the {others[0].server_gpu}."
        )


def _miss(miss: Miss, models: list[str]) -> str:
    if miss.count == 1:
        return f"{miss.mean:.0%} in one case"
    others = [name for name in models if name not in miss.models]
    unchecked = f", but not checked for {joined(others)}" * bool(others)
    return f"{miss.mean:.0%} on average ({miss.worst:.0%} at worst{unchecked})"


def limits(estimate: ModelEstimate) -> Iterator[str]:
    engines = estimate.engines
    if borrowed := {kernel: gpu for x in engines for kernel, gpu in x.borrowed.items()}:
        yield (
            f"Measured only on the {joined(sorted({*borrowed.values()}))}, and scaled to this "
            f"GPU's memory and arithmetic: {joined(sorted(borrowed))}."
        )
    for (kernel, axis), (size, least, most) in {
        k: v for x in engines for k, v in x.far.items()
    }.items():
        measured = f"{least} to {most}" if least < most else f"only {most}"
        yield (
            f"Far outside what was measured, so the error may be larger: {kernel} with {axis} = "
            f"{size}, against {measured}."
        )
    for engine in (engine for engine in engines if engine.has_expert_overhead):
        yield (
            f"{engine.env}: what it keeps for itself grows with the model, since loading experts "
            f"in {engine.entries[0].format} loses memory to padding, copies and fragmentation."
        )
    for engine in (engine for engine in engines if engine.lacks_longest):
        yield (
            f"{engine.env}: on the fewest GPUs, the cache has no room for the model's longest "
            f"sequence, of {engine.lacks_longest:,} tokens."
            + " vLLM then starts only with a shorter limit, such as --max-model-len auto."
            * is_in("vllm", engine.env)
        )
    if any(x.decode_us < _SHORT_STEP_US for own in engines for x in own.defaults):
        yield "Steps this short may wait for the engine's scheduler, so the rate may be far lower."
    left_out = [*dict.fromkeys(part for engine in engines for part in engine.left_out)]
    yield f"Left out: {'; '.join([*left_out, 'prefix caching', 'speculative decoding'])}."


def wait_note(tables: list[Table]) -> list[str]:
    """Explain the mark on a rate, if these tables have one."""
    note = (
        f"A {_WAITS} marks a rate that is held back by over a tenth, as the GPU waits for the CPU "
        "in prefills. A faster CPU helps, and `narrowbench advise` tries flags that end the wait."
    )
    cells = [cell for x in tables for row in x.rows for cell in row[1:]]
    if any(_WITH_NO_WAIT in cell for cell in cells):
        note += " Of two gains, the second is what the format gives once neither server waits."
    return [note] * any(_WAITS in cell for cell in cells)


def overview(estimates: list[ModelEstimate]) -> Table:
    """Tabulate several models as they are, for one GPU and one traffic."""
    headers = ["Model", "Engine", "Users", "GPUs", *_TIMES]
    rows = [
        [estimate.model, x.env, str(x.users), str(x.tp_size) if x.fits else "-", *_times(x)]
        for estimate in estimates
        for engine in estimate.engines
        for x in map(chosen, by_users(engine.defaults).values())
    ]
    traffic = estimates[0].traffic
    caption = (
        f"Estimates, not measurements, for {traffic.prompt_tokens} tokens in and "
        f"{traffic.output_tokens} out, with the default flags. Communication between GPUs is left "
        "out. `narrowbench estimate MODEL` takes other models, traffic and formats."
    )
    title = f"Whole servers on the {estimates[0].gpu}"
    return Table(title, headers, rows, range(2, len(headers)), caption)


def _ms(time_us: float) -> str:
    return f"{time_us / 1e3:,.{int(time_us < 1e5)}f}"


def _rate(entry: Estimate) -> str:
    """Write three digits, which is more than an estimate has."""
    return f"{float(f'{entry.tokens_per_second:.3g}'):,g}" + _WAITS * _waits(entry)


def _waits(entry: Estimate) -> bool:
    return entry.host_slowdown > NOTABLE_WAIT
