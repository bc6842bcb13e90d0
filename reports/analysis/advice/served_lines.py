"""Make the advice. Where real servers were measured, they decide it."""

import math
import statistics
from dataclasses import replace

from narrowbench.harness.records.results import Measurement
from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.advice import step_parts
from narrowbench.reports.analysis.advice.backend_results import AdviceResults
from narrowbench.reports.analysis.advice.backend_selection import MARGIN
from narrowbench.reports.analysis.advice.command_lines import LayerAdviser
from narrowbench.reports.analysis.advice.engines import TILES
from narrowbench.reports.analysis.advice.findings import (
    ADVISED,
    DEFAULT,
    LOSSY,
    TILES_STAND_IN,
    TRIED,
    Advice,
    Check,
    CommandLine,
    EngineAdvice,
    Served,
    TracedStep,
)
from narrowbench.reports.analysis.advice.memory import weight_bytes
from narrowbench.reports.analysis.advice.server_results import ServerResult
from narrowbench.reports.analysis.advice.server_search import ServerSearch
from narrowbench.reports.analysis.comparison_rules import Outcome, outcome
from narrowbench.reports.analysis.total_error import total_error


def advise(evidence: AdviceResults, path: str | None = None, tiles: str | None = None) -> Advice:
    """Make the advice for each engine.

    `path` is that of a model on this machine, and `tiles` that of the folder from `tune`.
    """
    question, engines = evidence.question, []
    for env in evidence.engines:
        layers = LayerAdviser(evidence, env, path or question.model, tiles or TILES_STAND_IN)
        adviser = _ServerAdviser(evidence, env, layers) if question.has_servers else layers
        engines.append(adviser.advice())
    return Advice(
        model=question.model,
        needs_path=question.is_local and path is None,
        needs_own_code=question.needs_own_code,
        tp_size=question.tp_size,
        ep_size=question.ep_size,
        gpu=evidence.run.gpu,
        memory_bytes=evidence.gpu.memory_bytes if evidence.gpu else None,
        weight_bytes=weight_bytes(question.as_served(is_fused=False).layers),
        mix=question.tokens if question.is_mix else None,
        traffic=question.traffic,
        engines=engines,
    )


class _ServerAdviser:
    def __init__(self, evidence: AdviceResults, env: str, layers: LayerAdviser) -> None:
        assert evidence.question.traffic is not None
        self._evidence, self._env, self._layers = evidence, env, layers
        self._users, self._search = evidence.question.traffic.users, ServerSearch(evidence, env)

    def advice(self) -> EngineAdvice:
        search = self._search
        advice = replace(self._layers.advice(), is_finished=not search.lacking)
        if not (search.best and search.tried):
            # The lone layers' advice stands, as an estimate.
            default, *others = advice.launches
            failure = next((result.failure for result in search.tried if result.failure), None)
            return replace(advice, launches=[replace(default, failure=failure), *others])
        purposes = {search.tried[0]: DEFAULT}
        for result, purpose in ((search.best, ADVISED), (search.lossy, LOSSY)):
            if result:
                purposes.setdefault(result, purpose)
        checks = {x: self._check(x, own) for x, own in purposes.items() if x.verifying_starts}
        for result, check in list(checks.items()):
            if purposes[result] != DEFAULT and (check.failure or check.is_slower):
                del purposes[result]
        purposes |= {result: TRIED for result in search.tried if result not in purposes}
        launches = [self._launch(result, purpose) for result, purpose in purposes.items()]
        facts = search.tried[0].facts
        advice = replace(advice, launches=launches, checks=list(checks.values()))
        return replace(
            advice,
            command=advice.advised.command,
            captured_tokens=facts.captured_tokens if facts else None,
            pp_size=search.stages,
            tiles_left_out=self._why_no_tiles(),
        )

    def _why_no_tiles(self) -> str | None:
        tiles, search = self._evidence.question.tiles, self._search
        if not tiles or tiles.env != self._env or search.lacking:
            return None
        if tiles.gpu != self._evidence.run.gpu:
            return f"they were tuned on {tiles.gpu or 'a CPU'}"
        is_tried = any(TILES in result.choices for result in search.tried)
        return None if is_tried else "the backend that reads them has no time"

    def _launch(self, result: ServerResult, purpose: str) -> CommandLine:
        errors = {
            name: max(total_error(x.format_error, x.kernel_error) for x in checked)
            for name, (_, checked) in self._search.lossy_flags().items()
            if name in result.choices
        }
        launch = self._layers.launch(purpose, result.choices)
        return replace(
            launch,
            steps=[] if errors else launch.steps,
            is_lossy=bool(errors),
            added_errors=errors,
            served=[self._served(result, users) for users in self._users if result.loads(users)],
            server=result.facts,
            traced=[self._traced(result, row) for row in result.steps],
            failure=result.failure,
        )

    def _speedup(self, result: ServerResult, users: int) -> noise.Estimate | None:
        default = self._search.tried[0]
        if result is default or not default.search.loads(users):
            return None
        # One that was only tried has the search's start alone, so it is set against that start.
        old = (default if result.verifying_starts else default.search).token_us(users)
        return noise.ratio_of(old, result.token_us(users))

    def _served(self, result: ServerResult, users: int) -> Served:
        latencies = [row.latency for row in result.loads(users) if row.latency]
        speedup, stages = self._speedup(result, users), self._search.stages
        times = result.token_us(users)
        return Served(
            users=users,
            tokens_per_second=1e6 / statistics.median(times) / stages,
            first_token_ms=statistics.median(x.first_token_ms for x in latencies) * stages,
            token_ms=statistics.median(x.token_ms for x in latencies) * stages,
            is_measured=self._evidence.question.tp_size == stages == 1,
            starts=len(times),
            is_steady=not any(row.notes for row in result.loads(users)),
            speedup=speedup.value if speedup else None,
            speedup_interval=speedup.interval() if speedup else None,
            search_tokens_per_second=1e6 / (result.search.token_us(users) or times)[0] / stages,
        )

    def _traced(self, result: ServerResult, row: Measurement) -> TracedStep:
        kinds = {
            kernel.name: contest.flag.kind
            for contest, trial in self._layers.selected(result.choices)
            for lone in trial.every_row
            for kernel in lone.kernels
        }
        return TracedStep(
            phase="decode" if row.case.get("q") == 1 else "prefill",
            tokens=step_parts.tokens_of(row),
            wall_us=statistics.median(row.samples_us),
            device_us=step_parts.device_us(row),
            parts_us=step_parts.parts_of(row, kinds),
        )

    def _check(self, result: ServerResult, purpose: str) -> Check:
        speedups = (self._speedup(result, users) for users in self._users if result.loads(users))
        # `outcome` judges times, so it calls a ratio under 1 faster.
        outcomes = (outcome(x.value, x.interval(len(self._users)), MARGIN) for x in speedups if x)
        blocks = max((model.layers for model in self._evidence.run.models), default=0)
        return Check(
            purpose=purpose,
            blocks=math.ceil(blocks / self._search.stages),
            starts=result.verifying_starts,
            failure=result.failure,
            missing_kernels=[] if purpose == LOSSY else self._missing_kernels(result),
            is_slower=Outcome.FASTER in outcomes,
            steps=[self._traced(result, row) for row in result.steps],
        )

    def _missing_kernels(self, result: ServerResult) -> list[str]:
        """Name each lone layer's longest kernel that the server's step of that size did not run."""
        missing = set[str]()
        for contest, trial in self._layers.selected(result.choices):
            for step in result.steps:
                lone = zip(
                    contest.layers, trial.rows.get(step_parts.tokens_of(step), ()), strict=False
                )
                calls = (row.kernels for layer, row in lone if not layer.may_be_folded)
                longest = (max(x, key=lambda k: k.end_us - k.start_us) for x in calls if x)
                missing |= step_parts.functions_of(longest) - step_parts.functions_of(step.kernels)
        return sorted(missing)
