"""Set the steps of the real engine beside what the lone layers predicted."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

from narrowbench.harness.records.advice_request import AskedLayer, phase_of
from narrowbench.harness.records.engine_steps import (
    KernelSum,
    TracedStep,
    WantedStep,
    sums_by_function,
)
from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.advice.backend_results import (
    AdviceResults,
    BackendResult,
    Times,
    summed,
)
from narrowbench.reports.analysis.advice.backend_selection import MARGIN, goals_of, mixed
from narrowbench.reports.analysis.advice.engines import ServerSettings
from narrowbench.reports.analysis.advice.findings import (
    Advice,
    Check,
    CheckedStep,
    CommandLine,
    EngineAdvice,
    PredictionGap,
    StepChange,
)
from narrowbench.reports.analysis.comparison_rules import Outcome, outcome

LARGEST_GAP = 0.15
_DEVICE, _WALL, _LAYERS = map(attrgetter, ("device_us", "wall_us", "layers_us"))


@dataclass(frozen=True, kw_only=True)
class Start:
    """One process of an engine. It has steps or a failure."""

    env: str
    settings: ServerSettings
    steps: list[TracedStep]
    failure: str | None = None


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What `verification.json` holds."""

    run: str
    blocks: int
    counts: list[int]  # Of each of the request's layers, in the cut-down model.
    starts: list[Start]

    def of(self, env: str, launch: CommandLine) -> list[Start]:
        return [s for s in self.starts if (s.env, s.settings) == (env, launch.settings)]


def wanted_steps(evidence: AdviceResults, env: str, launch: CommandLine) -> list[WantedStep]:
    steps = []
    for tokens in evidence.question.steps:
        calls = [
            (layer, row.kernels)
            for layers, trial in _counted(evidence, env, launch)
            for layer, row in zip(layers, trial.rows[tokens], strict=True)
        ]
        sure = (call for layer, call in calls if call and not layer.may_be_folded)
        longest = (max(call, key=lambda k: k.end_us - k.start_us) for call in sure)
        steps.append(
            WantedStep(
                tokens=tokens,
                phase=phase_of(tokens),
                is_captured=tokens <= evidence.captured[env],
                kernels=sorted({kernel.name for _, call in calls for kernel in call}),
                main_kernels=sorted({kernel.name for kernel in longest}),
            )
        )
    return steps


def runs_flashinfer(evidence: AdviceResults, env: str, launch: CommandLine) -> bool:
    """Say whether the engine chose FlashInfer's experts, which a server tunes as it starts."""
    rows = (row for _, trial in _counted(evidence, env, launch) for row in trial.every_row)
    chosen = ((row.dispatched or "").lower() for row in rows if row.op == "moe")
    return any(name.startswith(("flashinfer", "trtllm")) for name in chosen)


def with_checks(advice: Advice, evidence: AdviceResults, verification: Verification) -> Advice:
    cut = evidence.recounted(verification.counts)
    engines = [
        replace(
            engine,
            checks=[
                _check(cut, engine, launch, verification)
                for launch in engine.launches
                if verification.of(engine.env, launch)
            ],
        )
        for engine in advice.engines
    ]
    return replace(advice, engines=engines)


def _counted(
    evidence: AdviceResults, env: str, launch: CommandLine
) -> list[tuple[list[AskedLayer], BackendResult]]:
    """Give each flag's layers that a command line's times count, with its backend on them."""
    return [
        (contest.layers, trial)
        for contest in evidence.contests(env)
        for trial in (contest.default, *contest.rivals)
        if not contest.default.fault
        if trial.backend.value == launch.choices.get(contest.flag.name, contest.flag.default.value)
    ]


def _check(
    cut: AdviceResults, engine: EngineAdvice, launch: CommandLine, verification: Verification
) -> Check:
    default = engine.launches[0]
    starts = verification.of(engine.env, launch)
    before = [] if launch is default else verification.of(engine.env, default)
    counted = _counted(cut, engine.env, launch)
    trials = [trial for _, trial in counted]
    defaults = [trial for _, trial in _counted(cut, engine.env, default)]

    def change(tokens: int) -> StepChange:
        new, old = _times(starts, _DEVICE)[tokens], _times(before, _DEVICE).get(tokens)
        time_us = statistics.median(new)
        if not old:
            return StepChange(
                time_us=time_us, change_us=None, change_interval=None, predicted_change_us=None
            )
        old_us, ends = statistics.median(old), noise.ratio_of(new, old).interval()
        return StepChange(
            time_us=time_us,
            change_us=time_us - old_us,
            change_interval=ends and ((ends[0] - 1) * old_us, (ends[1] - 1) * old_us),
            predicted_change_us=_sum(trials, tokens) - _sum(defaults, tokens),
        )

    def checked(tokens: int) -> CheckedStep:
        own = (step for start in starts for step in start.steps if step.tokens == tokens)
        steps = sorted(own, key=_LAYERS)
        predicted_us, middle = _sum(trials, tokens), steps[len(steps) // 2]
        return CheckedStep(
            tokens=tokens,
            predicted_us=predicted_us,
            traced_us=middle.layers_us,
            gap=_gap(counted, predicted_us, middle),
            device=change(tokens),
        )

    missing = (name for start in starts for step in start.steps for name in step.missing_kernels)
    return Check(
        purpose=launch.purpose,
        blocks=verification.blocks,
        starts=len(starts),
        failure=next((start.failure for start in starts if start.failure), None),
        missing_kernels=list(dict.fromkeys(missing)),
        is_slower=_is_slower(cut, launch, starts, before),
        steps=list(map(checked, _times(starts, _LAYERS))),
    )


def _gap(
    counted: list[tuple[list[AskedLayer], BackendResult]], predicted_us: float, step: TracedStep
) -> PredictionGap | None:
    excess_us = step.layers_us - predicted_us
    predicted = sums_by_function(
        kernel
        for layers, trial in counted
        for layer, row in zip(layers, trial.rows[step.tokens], strict=True)
        for kernel in row.kernels * layer.count
    )
    if abs(excess_us) <= LARGEST_GAP * step.layers_us or not predicted:
        return None
    gaps = (
        PredictionGap(kernel=name, predicted=own, traced=step.functions.get(name, KernelSum()))
        for name, own in predicted.items()
    )
    return max(gaps, key=lambda gap: (gap.traced.time_us - gap.predicted.time_us) * excess_us)


def _times(starts: list[Start], time_of: Callable[[TracedStep], float]) -> Times:
    times: Times = {}
    for step in (step for start in starts for step in start.steps):
        times.setdefault(step.tokens, []).append(time_of(step))
    return times


def _sum(trials: list[BackendResult], tokens: int) -> float:
    return statistics.median(summed(trial.device_us for trial in trials).get(tokens, [0]))


def _is_slower(
    cut: AdviceResults, launch: CommandLine, starts: list[Start], before: list[Start]
) -> bool:
    goals = goals_of(cut.question)
    mixes = next((goal for goal in goals if goal.name == launch.purpose), goals[0]).mixes
    pairs = [(_times(starts, time_of), _times(before, time_of)) for time_of in (_DEVICE, _WALL)]
    ratios = [
        noise.ratio_of(mixed(new, mix), mixed(old, mix))
        for new, old in pairs
        for mix in mixes
        if new and old
    ]
    return any(
        outcome(ratio.value, ratio.interval(len(ratios)), MARGIN) is Outcome.SLOWER
        for ratio in ratios
    )
