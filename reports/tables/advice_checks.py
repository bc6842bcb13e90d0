"""What `advise --verify` found, in words."""

import textwrap
from collections.abc import Iterator

from narrowbench.reports.analysis.advice.findings import (
    ADVISED,
    DEFAULT,
    Change,
    Check,
    EngineAdvice,
)
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.table import Table

_LARGEST_GAP = 0.15
_NAME_WIDTH, _CAUSE_WIDTH = 60, 300
_WHY_A_GAP = (
    "A lone layer has a cold cache and even routing; dummy weights may crowd a few experts, and "
    "the engine may fuse a cast or a shared expert"
)


def check_lines(engine: EngineAdvice) -> Iterator[str]:
    for check in engine.checks:
        name = _name(check)
        if check.failure:
            cause = textwrap.shorten(check.failure, _CAUSE_WIDTH)
            yield f"Not verified: the engine failed with {name}: {cause}"
        if check.missing_kernels:
            kernels = "; ".join(kernel[:_NAME_WIDTH] for kernel in check.missing_kernels)
            yield f"Not verified: with {name}, the engine's trace lacks {kernels}."
        if check.is_slower:
            yield f"Not verified: the engine was slower with {name} than with the default."
        if check.holds:
            yield f"Verified: the engine starts with {name}, and runs the predicted kernels."
    gaps = {
        step.tokens
        for check in engine.checks
        for step in check.steps
        if abs(step.predicted_us - step.traced_us) > _LARGEST_GAP * step.traced_us
    }
    if gaps:
        counts = ", ".join(map(str, sorted(gaps)))
        yield f"The prediction is over {_LARGEST_GAP:.0%} off at M = {counts}. {_WHY_A_GAP}."


def check_tables(engine: EngineAdvice) -> list[Table]:
    rows = [
        [
            check.purpose,
            str(step.tokens),
            *map(figures.figure, (step.predicted_us, step.traced_us)),
            *_change(step.device),
            *_change(step.wall),
        ]
        for check in engine.checks
        for step in check.steps
    ]
    headers = ["Flags", "Tokens", "Layers, predicted", "Traced"]
    headers += ["Device", "Change", "Predicted", "Wall", "Change", "Predicted"]
    caption = "Device and Wall are the whole step. A change is from the default flags."
    return [
        Table(
            f"The real engine, on {check.blocks} blocks of dummy weights, in µs",
            headers,
            rows,
            range(1, len(headers)),
            caption,
        )
        for check in engine.checks[: bool(rows)]
    ]


def _name(check: Check) -> str:
    is_phase = check.purpose not in (DEFAULT, ADVISED)
    return f"the flags for {check.purpose}" if is_phase else f"the {check.purpose} flags"


def _change(change: Change) -> list[str]:
    if change.change_us is None:
        return [figures.figure(change.time_us), figures.ABSENT, figures.ABSENT]
    ends = change.change_interval
    spread = f" ±{(ends[1] - ends[0]) / 2:.0f}" if ends else ""
    changes = f"{change.change_us:+.0f}{spread}", f"{change.predicted_change_us:+.0f}"
    return [figures.figure(change.time_us), *changes]
