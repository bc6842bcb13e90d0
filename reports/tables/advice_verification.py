"""What `advise --verify` found, in words."""

import math
import textwrap
from collections.abc import Iterator

from narrowbench.harness.records.text import counted
from narrowbench.reports.analysis.advice.findings import (
    ADVISED,
    DEFAULT,
    Check,
    CheckedStep,
    EngineAdvice,
    StepChange,
)
from narrowbench.reports.analysis.advice.verification import LARGEST_GAP
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.table import Table

_NAME_WIDTH, _CAUSE_WIDTH = 60, 300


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
            yield (
                f"Verified on {counted(check.blocks, 'block')}: the engine starts with {name}, "
                "and runs the predicted kernels."
            )
        if gaps := [step for step in check.steps if step.gap]:
            counts = ", ".join(str(step.tokens) for step in gaps)
            widest = max(gaps, key=lambda step: abs(math.log(_off(step))))
            yield (
                f"With {name}, the prediction is over {LARGEST_GAP:.0%} off at M = {counts}. "
                f"{_cause(widest)}"
            )


def _off(step: CheckedStep) -> float:
    return max(step.traced_us, 1) / step.predicted_us


def _cause(step: CheckedStep) -> str:
    assert step.gap is not None
    predicted, traced = step.gap.predicted, step.gap.traced
    kernel = step.gap.kernel[:_NAME_WIDTH]
    if traced.launches == predicted.launches:
        cause = f"{kernel} takes {traced.time_us:.0f} µs in the engine, not {predicted.time_us:.0f}"
    else:
        cause = f"the engine launches {kernel} {counted(traced.launches, 'time')}"
        cause += f", not {predicted.launches}"
    return f"At M = {step.tokens}, the largest part is that {cause}."


def check_tables(engine: EngineAdvice) -> list[Table]:
    rows = [
        [
            check.purpose,
            str(step.tokens),
            *map(figures.figure, (step.predicted_us, step.traced_us)),
            *_change(step.device),
        ]
        for check in engine.checks
        for step in check.steps
    ]
    headers = ["Flags", "Tokens", "Layers, predicted", "Traced"]
    headers += ["Whole step", "Change", "Predicted"]
    caption = (
        "All times are on the device, and the engine is not compiled as a server's is. The whole "
        "step is followed by its change from the default flags, and the change that was predicted."
    )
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


def _change(change: StepChange) -> list[str]:
    if change.change_us is None:
        return [figures.figure(change.time_us), figures.ABSENT, figures.ABSENT]
    ends = change.change_interval
    spread = f" ±{(ends[1] - ends[0]) / 2:.0f}" if ends else ""
    changes = f"{change.change_us:+.0f}{spread}", f"{change.predicted_change_us:+.0f}"
    return [figures.figure(change.time_us), *changes]
