"""What the lone layers showed, in words."""

from collections.abc import Iterator

from narrowbench.reports.analysis.advice.engines import TILES
from narrowbench.reports.analysis.advice.findings import (
    ADVISED,
    LOSSY,
    TRIED,
    BackendFinding,
    CommandLine,
    EngineAdvice,
    FlagFinding,
    Step,
)
from narrowbench.reports.analysis.collate import caveat_text
from narrowbench.reports.tables import caveats, figures
from narrowbench.reports.tables.advice_blocks import Block, Typed, speedup, spread
from narrowbench.reports.tables.table import Table

_LABELS = {
    "same": "The default already runs",
    "faster": "Also faster, but by less:",
    "tie": "Tied:",
    "mixed": "Faster for some steps and slower for others:",
    "inconclusive": "Inconclusive:",
    "slower": "Slower:",
    "unsupported": "Refused here, or replaced by another kernel:",
    "failed": "Failed:",
    "unfinished": "Not settled:",
}
# Right kernels differ by a few percent of their error, from one shape to the next.
_ERROR_CHANGE = 1.1


def estimate(engine: EngineAdvice) -> list[Block]:
    """Give the advice where no server has decided it."""
    blocks: list[Block] = [_headline(engine), Typed([engine.command])]
    for launch in engine.launches[1:]:
        if launch.purpose != ADVISED:
            heading = f"If {launch.purpose} matters most{_crossing(launch)}:"
            blocks += [heading, Typed([launch.command])]
    return [*blocks, *[_steps(engine)] * bool(engine.launches[0].steps)]


def warnings(engine: EngineAdvice) -> Iterator[str]:
    """Give what bears on the command lines, whoever chose them."""
    for flag in engine.flags:
        yield from (*_wrong(flag), *_accuracy(engine, flag), *_caveats(engine, flag))
    yield from (*_untuned(engine), *_slow(engine))


def verdicts(engine: EngineAdvice) -> list[str]:
    return [*map(_summary, engine.flags), f"The sums leave out: {'; '.join(engine.left_out)}."]


def formats_table(engine: EngineAdvice) -> list[Table]:
    if not engine.formats:
        return []
    headers = ["Format", "Weights, GiB", "Error, %"]
    headers += [f"Speed in a {x.phase} of {x.tokens}" for x in engine.formats[0].steps]
    rows = [
        [
            item.format,
            figures.figure(item.weight_bytes / 2**30),
            figures.figure(item.error and 100 * item.error),
            *(figures.ratio(step.speedup or 1) for step in item.steps),
        ]
        for item in engine.formats
    ]
    caption = (
        "An estimate from the lone layers with weights, under the default kernels. A server gains "
        "less. To serve a format, you need a checkpoint in it, unless a lossy line has the engine "
        "quantise. The error is that of a layer's output, on Gaussian values. Real activations "
        "have outliers, which cost more, above all in INT8. Task accuracy is not measured."
    )
    return [
        Table("Should I quantise, and to what?", headers, rows, range(1, len(headers)), caption)
    ]


def details(engine: EngineAdvice) -> list[Block]:
    blocks: list[Block] = []
    for flag in engine.flags:
        blocks += [_backends(flag)] if any(item.steps for item in flag.backends) else []
        if faults := list(_faults(flag, flag.backends)):
            blocks.append(faults)
    return blocks


def without_times(engine: EngineAdvice) -> list[Block]:
    """Say that there is no advice, and why.

    A command line would pass for advice to keep the default.
    """
    notes = []
    for flag in engine.flags:
        notes += [*_wrong(flag), _summary(flag), *_faults(flag, flag.backends[:1])]
    return ["There is no advice, since no backend has a time.", [*notes, *_slow(engine)]]


def _headline(engine: EngineAdvice) -> str:
    advised = engine.launch(ADVISED)
    if advised is None:
        is_sound = all(flag.backends[0].verdict == "default" for flag in engine.flags)
        is_settled = all(b.verdict != "unfinished" for flag in engine.flags for b in flag.backends)
        return (
            "Keep the default:"
            if is_sound and is_settled
            else "No backend can be advised over the default:"
        )
    if advised.mix_speedup is None:
        return "The lone layers favour these flags:"
    gain = speedup(advised.mix_speedup, advised.mix_speedup_interval)
    return f"For your mix, these layers are {gain} as fast with this{_crossing(advised)}:"


def _crossing(launch: CommandLine) -> str:
    counts = " and ".join(map(str, launch.crossings))
    return f" (the lead changes near {counts} tokens)" if counts else ""


def _steps(engine: EngineAdvice) -> Table:
    default, *others = engine.launches
    headers = ["Step", "Tokens", "Default, µs"]
    rows = [[s.phase, str(s.tokens), _time(s)] for s in default.steps]
    for launch in others:
        headers += ["Advised, µs" if launch.purpose == ADVISED else f"For {launch.purpose}, µs"]
        headers += ["Speedup"]
        for row, step in zip(rows, launch.steps, strict=True):
            row += [figures.figure(step.time_us), speedup(step.speedup, step.speedup_interval)]
    caption = (
        "Times on the device; ± or a range gives the 95% interval. A server gains less, and "
        "nothing in a step where the GPU waits for the host."
    )
    *first, last = [flag.layers for flag in engine.flags if flag.backends[0].steps] or ["layers"]
    layers = " and ".join(filter(None, [", ".join(first), last]))
    return Table(f"The {layers} of one step", headers, rows, range(1, len(headers)), caption)


def _time(step: Step) -> str:
    return figures.figure(step.time_us) + spread(step.time_us, step.time_interval, figures.figure)


def _named(flag: FlagFinding, item: BackendFinding) -> str:
    is_default = item is flag.backends[0]
    return f"the default for the {flag.layers}" if is_default else f"{flag.flag} {item.value}"


def _summary(flag: FlagFinding) -> str:
    default, *rivals = flag.backends
    if advised := next((item for item in rivals if item.verdict == "advised"), None):
        choice = f"use {advised.value}"
    elif default.fault:
        choice = f"no advice, since the default has no time ({default.verdict})"
    else:
        choice = "keep the default"
    groups = (
        f" {label} {', '.join(values)}."
        for verdict, label in _LABELS.items()
        if (values := [item.value for item in rivals if item.verdict == verdict])
    )
    return f"{flag.flag}: {choice}.{''.join(groups)}"


def _wrong(flag: FlagFinding) -> Iterator[str]:
    for item in flag.backends:
        if item.fault and item.verdict == "wrong":
            fault = item.fault
            place = f"({fault.layer}, at M = {fault.tokens})"
            place = f"on the check's hard input {fault.probe}" if fault.probe else place
            if fault.caveats:
                known = caveat_text(fault.caveats)
                why = "the release that made this run took a known limit for a fault"
                yield f"{_named(flag, item)} has no time, since {why}. {known}"
            else:
                line = f"Avoid {_named(flag, item)}: its output was wrong {place}."
                yield f"{line} {fault.doubt}".strip()


def _caveats(engine: EngineAdvice, flag: FlagFinding) -> Iterator[str]:
    for item in _in_use(engine, flag):
        name = _named(flag, item)
        if item.caveats:
            yield f"{caveats.MARK} {name} has a caveat. {caveat_text(item.caveats)}"
        if item.needs_compat:
            yield caveats.compat_line(name)
        if item.lacked_kernel:
            yield caveats.cubins_line(name, item.lacked_kernel)


def _faults(flag: FlagFinding, items: list[BackendFinding]) -> Iterator[str]:
    for item in items:
        if item.fault and item.fault.reason:
            place = f"{item.fault.layer}, at M = {item.fault.tokens}"
            name = _named(flag, item)
            yield f"{name[0].upper()}{name[1:]}, {item.verdict} ({place}): {item.fault.reason}"


def _in_use(engine: EngineAdvice, flag: FlagFinding) -> list[BackendFinding]:
    """Give the flag's backends that are used by a command line that is shown."""
    others = (item for item in engine.launches[1:] if item.purpose not in (TRIED, LOSSY))
    shown = [engine.advised, *others]
    values = {launch.choices.get(flag.flag, flag.backends[0].value) for launch in shown}
    return [item for item in flag.backends if item.value in values]


def _accuracy(engine: EngineAdvice, flag: FlagFinding) -> Iterator[str]:
    default = flag.backends[0]
    for item in _in_use(engine, flag):
        # Formats cost differently only without a cast, and then far more than any kernel does.
        if change := _error_change(flag, default.format_error, item.format_error):
            yield f"{_named(flag, item)} {change}, since it leaves the activations in BF16."
        elif change := _error_change(flag, default.kernel_error, item.kernel_error, item.rounding):
            yield f"{_named(flag, item)} {change}."


def _error_change(
    flag: FlagFinding, before: float | None, after: float | None, why_larger: str | None = None
) -> str | None:
    if not (before and after) or max(after / before, before / after) <= _ERROR_CHANGE:
        return None
    cause = f", since {why_larger}" if why_larger and after > before else ""
    return (
        f"{'raises' if after > before else 'lowers'} the error of the {flag.layers} "
        f"from {100 * before:.2g}% to {100 * after:.2g}%{cause}"
    )


def _untuned(engine: EngineAdvice) -> Iterator[str]:
    has_tiles = any(TILES in launch.choices for launch in engine.launches)
    for flag in engine.flags:
        if any(x.is_untuned for x in _in_use(engine, flag)) and not (flag.is_tunable and has_tiles):
            hint = f" To search for a better one: {engine.tune_command}" if flag.is_tunable else ""
            if hint and engine.advised.served:
                hint += " --out tiles. Then add --tiles tiles --resume here, to try it on a server."
            yield f"The {flag.layers} run on a fallback tile, with no tuning file.{hint}"


def _slow(engine: EngineAdvice) -> Iterator[str]:
    for is_slow, why in ((True, ", as slow to compile; --slow adds them"), (False, " in this run")):
        left_out = [
            f"{flag.flag} {', '.join(values)}"
            for flag in engine.flags
            if (
                values := [
                    item.value
                    for item in flag.backends
                    if item.verdict == "left out" and item.needs_slow == is_slow
                ]
            )
        ]
        if left_out:
            yield f"Not tried{why}: {'; '.join(left_out)}."


def _backends(flag: FlagFinding) -> Table:
    timed = [item for item in flag.backends if item.steps]
    headers = ["Value", "Verdict", "Rounds", "Kernel error"]
    headers += [f"M = {step.tokens}" for step in timed[0].steps]
    rows = [
        [
            item.value,
            item.verdict,
            str(item.rounds),
            figures.error(item.kernel_error),
            *(figures.figure(step.time_us) for step in item.steps),
        ]
        for item in timed
    ]
    caption = "µs in one step, on the device. The error is a fraction, so 0.002 is 0.2%."
    return Table(f"{flag.flag}: the {flag.layers}", headers, rows, range(2, len(headers)), caption)
