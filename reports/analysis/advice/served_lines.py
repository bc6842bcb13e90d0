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
    REQUIRED,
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
from narrowbench.reports.analysis.advice.server_gains import is_surely_faster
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
    measured_bytes = weight_bytes(question.as_served(is_fused=False).layers)
    return Advice(
        model=question.model,
        needs_path=question.is_local and path is None,
        needs_own_code=question.needs_own_code,
        tp_size=question.tp_size,
        ep_size=question.ep_size,
        gpu=evidence.run.gpu,
        memory_bytes=evidence.gpu.memory_bytes if evidence.gpu else None,
        weight_bytes=measured_bytes,
        model_bytes=question.weight_bytes or measured_bytes,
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
        if not search.base:
            # The lone layers' advice stands, as an estimate.
            default, *others = advice.launches
            failure = next((result.failure for result in search.tried if result.failure), None)
            return replace(advice, launches=[replace(default, failure=failure), *others])
        launches, checks = self._lines(search.base)
        facts = search.tried[0].facts
        advice = replace(advice, launches=launches, checks=checks)
        return replace(
            advice,
            command=advice.advised.command,
            captured_tokens=facts.captured_tokens if facts else None,
            pp_size=search.stages,
            tiles_left_out=self._why_no_tiles(),
        )

    def _lines(self, base: ServerResult) -> tuple[list[CommandLine], list[Check]]:
        """Give the command lines, the printed ones first, and what --verify found.

        A line is withdrawn unless it still beats the one that it would replace. The base never
        is, since the default that it replaces is wrong or does not start.
        """
        search, default = self._search, self._search.tried[0]
        checked = {base: ADVISED if base is search.best else REQUIRED} | {default: DEFAULT}
        checks = [self._check(x, checked[x]) for x in search.tried if x in checked]
        kept, rivals = {ADVISED: base}, {}
        for result, purpose in ((search.best, ADVISED), (search.lossy, LOSSY)):
            if result and result is not base:
                checks.append(check := self._check(result, purpose, rival := kept[ADVISED]))
                if not (check.failure or check.is_slower or check.gains_too_little):
                    kept[purpose], rivals[result] = result, rival
        purposes = {default: DEFAULT} | {x: own for own, x in kept.items() if x is not default}
        purposes |= {result: TRIED for result in search.tried if result not in purposes}
        launches = [self._launch(x, purpose, rivals.get(x)) for x, purpose in purposes.items()]
        return launches, [check for check in checks if check.starts]

    def _why_no_tiles(self) -> str | None:
        tiles, search = self._evidence.question.tiles, self._search
        if not tiles or tiles.env != self._env or search.lacking:
            return None
        if tiles.gpu != self._evidence.run.gpu:
            return f"they were tuned on {tiles.gpu or 'a CPU'}"
        is_tried = any(TILES in result.choices for result in search.tried)
        return None if is_tried else "the backend that reads them has no time"

    def _launch(
        self, result: ServerResult, purpose: str, rival: ServerResult | None
    ) -> CommandLine:
        errors = {
            name: max(total_error(x.format_error, x.kernel_error) for x in checked)
            for name, (_, checked) in self._search.lossy_flags().items()
            if name in result.choices
        }
        launch, served = self._layers.launch(purpose, result.choices), self._all_served(result)
        return replace(
            launch,
            steps=[] if errors else launch.steps,
            is_lossy=bool(errors),
            added_errors=errors,
            served=served,
            server=result.facts,
            traced=[self._traced(result, row) for row in result.steps],
            failure=result.failure,
            is_gain_sure=is_surely_faster(served, self._all_served(rival)) if rival else None,
        )

    def _speedup(self, new: ServerResult, old: ServerResult, users: int) -> noise.Estimate | None:
        if new is old or not old.search.loads(users):
            return None
        # One that was only tried has the search's start alone, so it is set against that start.
        old = old if new.verifying_starts else old.search
        return noise.ratio_of(old.token_us(users), new.token_us(users))

    def _all_served(self, result: ServerResult) -> list[Served]:
        return [self._served(result, users) for users in self._users if result.loads(users)]

    def _served(self, result: ServerResult, users: int) -> Served:
        latencies = [row.latency for row in result.loads(users) if row.latency]
        speedup = self._speedup(result, self._search.tried[0], users)
        times, stages = result.token_us(users), self._search.stages
        return Served(
            users=users,
            tokens_per_second=1e6 / statistics.median(times) / stages,
            first_token_ms=statistics.median(x.first_token_ms for x in latencies) * stages,
            token_ms=statistics.median(x.token_ms for x in latencies) * stages,
            is_measured=self._evidence.question.tp_size == stages == 1,
            starts=len(times),
            start_rates=[1e6 / time_us / stages for time_us in times],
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

    def _check(
        self, result: ServerResult, purpose: str, rival: ServerResult | None = None
    ) -> Check:
        """Judge a server's later starts, against those of the one that it would replace."""
        loaded = filter(result.loads, self._users)
        found = (self._speedup(result, rival or result, users) for users in loaded)
        speedups = [speedup for speedup in found if speedup]
        # `outcome` judges times, so it calls a ratio under 1 faster.
        outcomes = (outcome(x.value, x.interval(len(self._users)), MARGIN) for x in speedups)
        gains = [speedup.value for speedup in speedups]
        blocks = max((model.layers for model in self._evidence.run.models), default=0)
        return Check(
            purpose=purpose,
            blocks=math.ceil(blocks / self._search.stages),
            starts=result.verifying_starts,
            failure=result.failure,
            missing_kernels=[] if purpose == LOSSY else self._missing_kernels(result),
            is_slower=Outcome.FASTER in outcomes,
            gains_too_little=bool(gains) and statistics.geometric_mean(gains) < 1 + MARGIN,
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
