"""Put the choice for each flag together, into command lines and their lone layers' times."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from narrowbench.harness.records.advice_request import phase_of
from narrowbench.harness.records.operations import describe
from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.advice.backend_results import (
    AdviceResults,
    BackendResult,
    FlagResults,
    summed,
)
from narrowbench.reports.analysis.advice.backend_selection import (
    MARGIN,
    BackendSelector,
    Goal,
    crossings,
    goals_of,
    mixed,
)
from narrowbench.reports.analysis.advice.engines import TILES, Choices
from narrowbench.reports.analysis.advice.findings import (
    ADVISED,
    DEFAULT,
    BackendFinding,
    CommandLine,
    EngineAdvice,
    FlagFinding,
    FormatFinding,
    Step,
    Verdict,
)
from narrowbench.reports.analysis.advice.memory import weight_bytes
from narrowbench.reports.analysis.comparison_rules import Outcome

_CASTS = "the casts of activations to 8 bits, most of which a server fuses into other kernels"


class LayerAdviser:
    """Advises from the lone layers. A list of backends' results has one for each flag."""

    def __init__(self, evidence: AdviceResults, env: str, model: str, tiles: str) -> None:
        """`model` and `tiles` are the paths or names that the command lines get."""
        self._question, self._engine = evidence.as_served(env), evidence.engines[env]
        self._evidence, self._env, self._model, self._tiles = evidence, env, model, tiles
        self._selectors = [
            BackendSelector(contest, self._question) for contest in evidence.contests(env)
        ]
        self._defaults = [selector.contest.default for selector in self._selectors]

    def advice(self) -> EngineAdvice:
        overall, *phases = goals_of(self._question)
        advised = self._choices(overall)
        launches = [self._launch(DEFAULT, self._defaults, self._defaults)]
        if advised != self._defaults:
            launches.append(self._launch(ADVISED, advised, self._defaults))
        command = launches[-1].command
        # In a prefill the GPU may wait for the host, so only a server can show a gain there.
        for goal in (goal for goal in phases if goal.name == "decode"):
            if (chosen := self._choices(goal)) != advised:
                launches.append(self._launch(goal.name, chosen, advised))
        return EngineAdvice(
            env=self._env,
            command=command,
            tune_command=self._tune_command(),
            captured_tokens=None,
            launches=launches,
            flags=list(map(self._flag, self._selectors, advised)),
            left_out=self._left_out(),
            formats=list(self._formats()),
        )

    def launch(self, purpose: str, choices: Choices) -> CommandLine:
        """Give the command line for these flags, which need not all choose kernels."""
        trials = [trial for _, trial in self.selected(choices)]
        launch = self._launch(purpose, trials, self._defaults)
        settings = self._engine.settings(choices)
        if TILES in choices and (tiles := self._question.tiles):
            settings.variables[tiles.variable] = self._tiles
            launch = replace(launch, steps=[])  # The lone layers ran without them.
        command = self._engine.command(self._model, self._question, settings)
        return replace(launch, command=command, settings=settings, choices=choices)

    def selected(self, choices: Choices) -> Iterator[tuple[FlagResults, BackendResult]]:
        """Give each flag's results, with those of the backend that these flags select."""
        for contest in (selector.contest for selector in self._selectors):
            value = choices.get(contest.flag.name)
            named = (trial for trial in contest.rivals if trial.backend.value == value)
            yield contest, next(named, contest.default)

    def _formats(self) -> Iterator[FormatFinding]:
        weights = [x for x in (*self._question.layers, *self._question.alternatives) if x.op]
        weights = [layer for layer in weights if layer.kind != "attention"]
        if not any(layer in weights for layer in self._question.alternatives):
            return
        found = {
            format: self._evidence.in_format(self._env, ("dense", "moe"), format)
            for format in dict.fromkeys(["bf16", *(layer.format for layer in weights)])
        }
        for format, trials in found.items():
            if trials and found["bf16"]:
                rows = [row for trial in trials for row in trial.every_row if format != "bf16"]
                errors = [row.format_error for row in rows]
                yield FormatFinding(
                    format=format,
                    weight_bytes=weight_bytes([x for x in weights if x.format == format]),
                    error=None if None in errors else max(filter(None, errors), default=0),
                    steps=self._steps(trials, found["bf16"]),
                )

    def _tune_command(self) -> str:
        sizes = {"--tp-sizes": self._question.tp_size, "--ep-sizes": self._question.ep_size}
        sharing = [word for name, size in sizes.items() if size > 1 for word in (name, str(size))]
        return shlex.join(["narrowbench", "tune", self._model, self._env, *sharing])

    def _choices(self, goal: Goal) -> list[BackendResult]:
        """Choose each flag's backend. One that the other flags rule out gives way to the next."""
        ranked = {
            selector.contest.flag.name: [
                selector.choice(goal),
                *selector.winners(goal),
                selector.contest.default,
            ]
            for selector in self._selectors
        }
        while True:
            values = {name: own[0].backend.value for name, own in ranked.items()}
            unfit = (
                own for own in ranked.values() if own[1:] and not own[0].backend.goes_with(values)
            )
            if not (first := next(unfit, None)):
                return [own[0] for own in ranked.values()]
            del first[0]

    def _launch(
        self, purpose: str, chosen: list[BackendResult], instead_of: list[BackendResult]
    ) -> CommandLine:
        flags = [selector.contest.flag for selector in self._selectors]
        pairs = [(flag, trial.backend) for flag, trial in zip(flags, chosen, strict=True)]
        choices = {flag.name: item.value for flag, item in pairs if item is not flag.default}
        settings = self._engine.settings(choices)
        # Where the default has no time, there is nothing to set these layers against.
        own, defaults = (
            [
                trial
                for trial, default in zip(side, self._defaults, strict=True)
                if not default.fault
            ]
            for side in (chosen, self._defaults)
        )
        changed = [
            (new, old)
            for new, old in zip(chosen, instead_of, strict=True)
            if new is not old and not old.fault
        ]
        mix = None
        if self._question.is_mix and own != defaults:
            (weights,) = goals_of(self._question)[0].mixes
            mix = noise.ratio_of(
                *(mixed(summed(t.device_us for t in side), weights) for side in (defaults, own))
            )
        return CommandLine(
            purpose=purpose,
            command=self._engine.command(self._model, self._question, settings),
            settings=settings,
            choices=choices,
            steps=self._steps(own, defaults),
            crossings=crossings(
                summed(new.device_us for new, _ in changed),
                summed(old.device_us for _, old in changed),
            ),
            mix_speedup=mix.value if mix else None,
            mix_speedup_interval=mix.interval() if mix else None,
        )

    def _steps(self, own: list[BackendResult], defaults: list[BackendResult]) -> list[Step]:
        times = summed(t.device_us for t in own)
        has_rival = own != defaults and not any(trial.fault for trial in defaults)
        steps = []
        for tokens, rounds in times.items():
            time, speedup = noise.time_of(rounds), None
            if has_rival:
                speedup = noise.ratio_of(summed(t.device_us for t in defaults)[tokens], rounds)
            steps.append(
                Step(
                    phase=phase_of(tokens),
                    tokens=tokens,
                    time_us=time.value,
                    time_interval=time.interval(),
                    device_us=time.value,
                    speedup=speedup.value if speedup else None,
                    speedup_interval=speedup.interval() if speedup else None,
                )
            )
        return steps

    def _flag(self, selector: BackendSelector, advised: BackendResult) -> FlagFinding:
        contest = selector.contest
        backends = [
            BackendFinding(
                value=trial.backend.value,
                verdict=self._verdict(selector, trial, advised),
                fault=trial.fault,
                needs_slow=trial.backend.is_slow and not self._question.with_slow,
                rounds=trial.rounds,
                kernel_error=trial.kernel_error,
                format_error=trial.format_error,
                rounding=trial.backend.rounding,
                caveats=list(dict.fromkeys(x for row in trial.every_row for x in row.caveats)),
                needs_compat=any(row.needs_compat for row in trial.every_row),
                lacked_kernel=next(filter(None, (r.lacked_kernel for r in trial.every_row)), None),
                is_untuned=any(row.tuned is False for row in trial.every_row),
                steps=self._steps([trial], [contest.default]),
            )
            for trial in (contest.default, *contest.rivals)
        ]
        flag = contest.flag
        return FlagFinding(
            flag=flag.name, layers=flag.layers, is_tunable=flag.is_tunable, backends=backends
        )

    def _verdict(
        self, selector: BackendSelector, trial: BackendResult, advised: BackendResult
    ) -> Verdict:
        default, overall = selector.contest.default, selector.goals[0]
        if trial.fault:
            return trial.fault.kind
        if trial is default or trial is advised:
            return "default" if trial is default else "advised"
        if trial.runs_as(default):
            return "same"
        if trial.rounds < self._question.rounds and selector.may_still_win(trial):
            return "unfinished"
        if default.fault:
            return "slower" if advised is not default else "unfinished"
        if trial in selector.winners(overall):
            return "faster"
        ratios = selector.ratios(trial, overall)
        if not any(ratio.is_behind for ratio in ratios):
            is_tied = all(ratio.outcome is Outcome.TIED for ratio in ratios)
            return "tie" if is_tied else "inconclusive"
        leads = any(ratio.value <= 1 - MARGIN and not ratio.is_behind for ratio in ratios)
        return "mixed" if leads else "slower"

    def _left_out(self) -> list[str]:
        usable = (
            selector.contest for selector in self._selectors if not selector.contest.default.fault
        )
        counted = [layer for contest in usable for layer in contest.layers]
        by_format: dict[str, list[str]] = {}
        for layer in self._question.layers:
            if layer not in counted and layer.kind != "attention":
                by_format.setdefault(layer.format, []).append(layer.name)
        layers = [
            f"the {form} layers ({', '.join(dict.fromkeys(names))})"
            for form, names in by_format.items()
        ]
        casts = [_CASTS] * any(describe(layer.op or "").has_unmeasured_cast for layer in counted)
        attention = ["attention"] * all(layer.kind != "attention" for layer in counted)
        return [*attention, "sampling", *self._question.left_out, *casts, *layers]
