"""What the real servers showed, in words."""

import shlex
import textwrap
from collections.abc import Iterator

from narrowbench.harness.records.text import counted
from narrowbench.reports.analysis.advice.backend_selection import MARGIN
from narrowbench.reports.analysis.advice.engines import TILES
from narrowbench.reports.analysis.advice.findings import (
    ADVISED,
    DEFAULT,
    LOSSY,
    REQUIRED,
    TILES_STAND_IN,
    Advice,
    CommandLine,
    EngineAdvice,
    TracedStep,
)
from narrowbench.reports.analysis.advice.server_gains import BETWEEN_STARTS
from narrowbench.reports.analysis.advice.step_parts import OTHER, PARTS, WAITING
from narrowbench.reports.analysis.advice.stored_checks import MEASURED_LAYERS
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.advice_blocks import Block, Typed
from narrowbench.reports.tables.table import Table

WITHIN_NOISE = "within the noise between one start of a server and the next"
_NAME_WIDTH, _CAUSE_WIDTH, _BAR_WIDTH = 60, 300, 50
_LETTERS = {name: name[0].upper() for name in (*PARTS.values(), OTHER)} | {WAITING: "."}


def answer(advice: Advice, engine: EngineAdvice) -> list[Block]:
    default, advised = engine.launches[0], engine.advised
    heading = (
        "Worth a try, but not proven faster:" if advised.is_gain_sure is False else "Launch with:"
    )
    heading = "Keep the default:" if advised is default else heading
    blocks: list[Block] = [heading, Typed([advised.command]), _served(advice, advised, default)]
    if advised is not default:
        blocks += _doubt(advised, "gain")
        blocks.append(_cost(advised, default) or "The default server failed, so no gain is given.")
    if lossy := engine.launch(LOSSY):
        errors = (f"{flag} adds {100 * x:.2g}%" for flag, x in lossy.added_errors.items())
        blocks += [
            "Faster still, but lossy:",
            Typed([lossy.command]),
            _served(advice, lossy, default),
            *_doubt(lossy, "gain over the first line"),
            f"To the error of a layer's output, {' and '.join(errors)}, on Gaussian inputs. Task "
            f"accuracy is not measured. {_cost(lossy, default)}",
        ]
    # The default's shows why the flags help.
    steps = sorted(default.traced, key=lambda step: step.phase != "decode")[:2]
    return blocks + ["Where the default's time goes:", _bars(steps)] * bool(steps)


def _doubt(launch: CommandLine, gain: str) -> list[str]:
    return [f"The {gain} is {WITHIN_NOISE}, so you may see none."] * (launch.is_gain_sure is False)


def _served(advice: Advice, launch: CommandLine, default: CommandLine) -> Table:
    assert advice.traffic is not None
    headers = [
        "Users",
        "Tokens a second",
        "Gain",
        "95% interval",
        "First token, ms",
        "Each token, ms",
    ]
    defaults = {item.users: item for item in default.served if launch is not default}
    rows = []
    for new in launch.served:
        old = defaults.get(new.users)
        rate, first, each = (
            figures.figure(getattr(new, name))
            + (f" ({figures.figure(getattr(old, name))})" if old else "")
            for name in ("tokens_per_second", "first_token_ms", "token_ms")
        )
        ends = " to ".join(map(figures.ratio, new.speedup_interval or ())) or figures.ABSENT
        rows.append([str(new.users), rate, figures.ratio(new.speedup), ends, first, each])
    if not (defaults and any(item.speedup_interval for item in launch.served)):
        for row in (headers, *rows):
            del row[3 if defaults else 2 : 4]
    starts = launch.served[0].starts
    source = "A real server" if launch.served[0].is_measured else "An estimate from one GPU's share"
    title = f"{advice.traffic.prompt_tokens} tokens in and {advice.traffic.output_tokens} out"
    caption = f"{source}, on dummy weights, over {counted(starts, 'start')}. "
    caption += "The default's figures are in brackets. " * bool(defaults)
    return Table(title, headers, rows, range(len(headers)), caption + "Waits are medians.")


def _cost(launch: CommandLine, default: CommandLine) -> str:
    new, old = launch.server, default.server
    if not (new and old):
        return ""
    is_first = all(item.starts == 1 for item in launch.served)
    return (
        f"With these flags, the memory that is left holds a KV cache of {new.cache_tokens:,} "
        f"tokens, against {old.cache_tokens:,}. The server started in {new.start_s:.0f} s, "
        f"against {old.start_s:.0f}, without reading weights."
    ) + " Any compiling is in those times, and falls mostly on the default's." * is_first


def _bars(steps: list[TracedStep]) -> Typed:
    lines = []
    for step in steps:
        whole, bar, so_far = sum(step.parts_us.values()), "", 0.0
        for name, time_us in step.parts_us.items():
            so_far += time_us
            bar = bar.ljust(round(_BAR_WIDTH * so_far / whole), _LETTERS[name])
        lines.append(f"{bar}  {_step_name(step)}, {figures.figure(whole / 1000)} ms")
    key = "   ".join(f"{_LETTERS[name]} {name}" for name in _parts(steps))
    return Typed([*lines, key], "text")


def _parts(steps: list[TracedStep]) -> list[str]:
    return [name for name in _LETTERS if any(name in step.parts_us for step in steps)]


def _step_name(step: TracedStep) -> str:
    return f"{step.phase} of {counted(step.tokens, 'user' if step.phase == 'decode' else 'token')}"


def limits(advice: Advice, engine: EngineAdvice) -> Iterator[str]:
    default = engine.launches[0]
    if not engine.is_finished:
        yield "The search is not finished, and may find better flags. --resume goes on with it."
    if engine.pp_size > 1:
        yield (
            f"The model does not fit at TP {advice.tp_size}, so the command has {engine.pp_size} "
            "pipeline stages. One was measured, and the stages are taken to work in turn. For a "
            "larger TP, ask again with --tp-sizes."
        )
    if advice.tp_size > 1:
        yield "One GPU's share was served alone, so the times leave out communication."
    if engine.tiles_left_out:
        yield f"The tuned tiles were not tried, since {engine.tiles_left_out}."
    elif any(TILES in x.choices for x in engine.launches) and TILES not in engine.advised.choices:
        yield "The tuned tiles were tried, and are not advised."
    if TILES_STAND_IN in engine.advised.settings.variables.values():
        yield f"Put the path of the folder from tune in place of {TILES_STAND_IN}."
    if engine.advised.server and default.server:
        captured = engine.advised.server.captured_tokens
        if captured > default.server.captured_tokens:
            yield "Graphs save the host's time, so they gain less on a host with a faster CPU."
    shown = filter(None, map(engine.launch, (DEFAULT, ADVISED, LOSSY)))
    if unsteady := [x.purpose for x in shown if not all(item.is_steady for item in x.served)]:
        yield (
            f"With the {' and the '.join(unsteady)} flags, the rate never settled, so it is "
            "uncertain, and so is any gain. A busy host can cause that."
        )
    if failed := [x for x in engine.launches if x.failure]:
        yield f"The server failed with: {'; '.join(map(_flags, failed))}. advice.md says why."
    if not engine.checks:
        yield (
            f"Each server was measured once, and two starts can differ by {BETWEEN_STARTS:.0%}. "
            "Add --verify --resume for an interval."
        )


def why_none(engine: EngineAdvice) -> str:
    """Say why the lone layers had to decide."""
    estimate = "No server was measured, so this is an estimate, and a server may gain nothing."
    if failure := engine.launches[0].failure:
        return f"{estimate} The server failed: {textwrap.shorten(failure, _CAUSE_WIDTH)}"
    return estimate + " --resume goes on to the servers." * (not engine.is_finished)


def check_lines(engine: EngineAdvice) -> Iterator[str]:
    for check in engine.checks:
        is_named = check.purpose in (DEFAULT, REQUIRED, ADVISED, LOSSY)
        name = f"the {check.purpose} flags" if is_named else f"the flags for {check.purpose}"
        if check.failure:
            cause = textwrap.shorten(check.failure, _CAUSE_WIDTH)
            yield f"Not verified: the engine failed with {name}: {cause}"
        if check.missing_kernels:
            kernels = "; ".join(kernel[:_NAME_WIDTH] for kernel in check.missing_kernels)
            yield f"Not verified: with {name}, the engine's trace lacks {kernels}."
        if check.is_slower:
            yield f"Not verified: {name} were slower than the first line above, and are withdrawn."
        elif check.gains_too_little and not check.failure:
            yield f"Measured again, {name} gained under {MARGIN:.0%}, so they are withdrawn."


def details(engine: EngineAdvice) -> list[Block]:
    users = [item.users for item in engine.advised.served]
    headers = ["Flags", *(counted(count, "user") for count in users), "Graphs to", "Step limit"]
    headers += ["Cache, tokens", "Start, s"]
    rows = []
    for launch in engine.launches:
        rates = {item.users: item.search_tokens_per_second for item in launch.served}
        names = "captured_tokens", "step_tokens", "cache_tokens", "start_s"
        facts = (figures.text(getattr(launch.server, name, None)) for name in names)
        rows.append([_flags(launch), *(figures.figure(rates.get(n)) for n in users), *facts])
    caption = (
        "Tokens a second in each server's first start, by which the flags were chosen. Graphs to "
        "and Step limit are the most tokens in one CUDA graph and in one step. The start's time is "
        "that of its last one; a first includes any compiling."
    )
    tried = Table("The servers that were tried", headers, rows, range(1, len(headers)), caption)
    failures = [f"{_flags(x)}: {x.failure}" for x in engine.launches if x.failure]
    return [tried, *[failures] * bool(failures), *_steps_table(engine)]


def _steps_table(engine: EngineAdvice) -> list[Table]:
    parts = _parts([step for launch in engine.launches for step in launch.traced])
    headers = ["Flags", "Step", "Wall clock", *map(str.capitalize, parts)]
    rows = [
        [
            _flags(launch),
            _step_name(step),
            *map(figures.figure, (step.wall_us, *map(step.parts_us.get, parts))),
        ]
        for launch in engine.launches
        for step in launch.traced
    ]
    caption = (
        "A prefill's wall clock runs from the request to its first token. Its parts cover only the "
        "time from its first kernel to its last, so they may add up to less. Tracing slows the "
        "host, so a prefill's wait is an upper bound."
    )
    table = Table("Single steps, in µs", headers, rows, range(2, len(headers)), caption)
    return [table] * bool(rows)


def cut_engines_table(engine: EngineAdvice) -> list[Table]:
    """Show the steps that an earlier release's --verify measured."""
    rows = [
        [check.purpose, str(x.tokens), *map(figures.figure, times)]
        for check in engine.checks
        for x in check.steps
        for times in [(x.parts_us.get(MEASURED_LAYERS), x.device_us, x.wall_us)]
    ]
    headers = ["Flags", "Tokens", "Measured layers", "Whole step", "On the wall clock"]
    caption = "Medians over its starts. The engine was not compiled, as a server's is."
    return [
        Table(
            f"The engine, on {check.blocks} blocks of dummy weights, in µs",
            headers,
            rows,
            range(1, len(headers)),
            caption,
        )
        for check in engine.checks[: bool(rows)]
    ]


def _flags(launch: CommandLine) -> str:
    flags = shlex.join(launch.settings.arguments) or "default"
    return flags + " and the tuned tiles" * (TILES in launch.choices)
