"""Read `verification.json`. Earlier releases' --verify wrote it, of engines cut to a few blocks."""

import statistics
from dataclasses import dataclass, replace

from pydantic import PositiveFloat, TypeAdapter

from narrowbench.harness.records.advice_request import phase_of
from narrowbench.reports.analysis.advice.engines import ServerSettings
from narrowbench.reports.analysis.advice.findings import Advice, Check, EngineAdvice, TracedStep

MEASURED_LAYERS = "measured layers"


@dataclass(frozen=True)
class _Step:
    tokens: int
    wall_us: PositiveFloat
    device_us: PositiveFloat
    layers_us: float
    missing_kernels: list[str]


@dataclass(frozen=True)
class _Start:
    env: str
    settings: ServerSettings
    steps: list[_Step]
    failure: str | None = None


@dataclass(frozen=True)
class _File:
    run: str
    blocks: int
    starts: list[_Start]


def with_stored_checks(advice: Advice, run: str, text: str) -> Advice:
    stored = TypeAdapter(_File).validate_json(text)
    if stored.run != run:
        raise ValueError("it is another run's")
    return replace(advice, engines=[replace(x, checks=_checks(x, stored)) for x in advice.engines])


def _checks(engine: EngineAdvice, stored: _File) -> list[Check]:
    by_purpose: dict[str, list[_Start]] = {}
    for start in (start for start in stored.starts if start.env == engine.env):
        purposes = (x.purpose for x in engine.launches if x.settings == start.settings)
        by_purpose.setdefault(next(purposes, " ".join(start.settings.arguments)), []).append(start)
    checks = []
    for purpose, starts in by_purpose.items():
        steps = [step for start in starts for step in start.steps]
        checks.append(
            Check(
                purpose=purpose,
                blocks=stored.blocks,
                starts=len(starts),
                failure=next((start.failure for start in starts if start.failure), None),
                missing_kernels=sorted({name for step in steps for name in step.missing_kernels}),
                is_slower=False,
                steps=[
                    _median([step for step in steps if step.tokens == tokens])
                    for tokens in sorted({step.tokens for step in steps})
                ],
            )
        )
    return checks


def _median(steps: list[_Step]) -> TracedStep:
    return TracedStep(
        phase=phase_of(steps[0].tokens),
        tokens=steps[0].tokens,
        wall_us=statistics.median(step.wall_us for step in steps),
        device_us=statistics.median(step.device_us for step in steps),
        parts_us={MEASURED_LAYERS: statistics.median(step.layers_us for step in steps)},
    )
