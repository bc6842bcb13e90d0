"""Which flags to try on a real server, and which to keep.

It tries one change at a time, on top of the best so far. Each choice follows from the stored rows
alone, so planning, a resumed run and a later report all take the same path.
"""

import math
import statistics
from collections.abc import Iterator

from narrowbench.harness.records.advice_request import phase_of
from narrowbench.harness.records.cells import Cell
from narrowbench.reports.analysis.advice.backend_results import AdviceResults, BackendResult
from narrowbench.reports.analysis.advice.backend_selection import MARGIN, BackendSelector
from narrowbench.reports.analysis.advice.engines import TILES, Choices, LossyFlag
from narrowbench.reports.analysis.advice.memory import pipeline_stages
from narrowbench.reports.analysis.advice.server_results import (
    SEARCH_ROUND,
    ServerResult,
    launch_name,
    server_cells,
    traced_steps,
)
from narrowbench.reports.analysis.advice.step_parts import device_us, tokens_of, waits_for_host

# A change may cost one number of users this much, since that is within a start's noise.
_MOST_LOSS = 0.05
_LARGEST_STEP = 32768


class ServerSearch:
    def __init__(self, evidence: AdviceResults, env: str) -> None:
        self._evidence, self._env, self._engine = evidence, env, evidence.engines[env]
        self._question = evidence.as_served(env)
        assert self._question.traffic is not None
        self._traffic = self._question.traffic
        self._vendor = next(x.vendor for x in evidence.run.environments if x.name == env)
        self._selectors = [BackendSelector(x, self._question) for x in evidence.contests(env)]
        self.tried: list[ServerResult] = []  # The default first.
        self.lacking: list[Cell] = []  # Of the server that is to start next.
        # The default, with any flags without which it is wrong or does not start.
        self.base: ServerResult | None = None
        self.best: ServerResult | None = None
        self.lossy: ServerResult | None = None  # If it is faster still.
        # The best flags so far, and the changes to them that are still to be tried.
        self._remaining: tuple[Choices, list[Choices]] | None = None
        self._search()

    @property
    def stages(self) -> int:
        """Give the pipeline stages that the model needs, to fit."""
        gpu, has_flag = self._evidence.gpu, self._engine.pp_flag is not None
        memory = gpu.memory_bytes if gpu and has_flag else None
        return pipeline_stages(self._question.weight_bytes, memory) if memory else 1

    def to_search(self) -> list[list[Cell]]:
        """Give the search's next start, and those that follow if one more change at most stays."""
        if not self.lacking:
            return []
        likely: list[Choices] = []
        if self._remaining:
            best, changes = self._remaining
            for base in (best | next(iter(changes), {}), best):
                likely += [base, *(base | change for change in changes[1:]), self._lossy_of(base)]
            if not self.tried:  # A model with a slower prefill gets smaller graphs.
                for graphs in self._with_graphs(max(self._traffic.prefills) // 2):
                    likely += [best | graphs, self._lossy_of(best | graphs)]
        results = map(self._stored, filter(self._goes_together, likely))
        starts = [self.lacking, *(self._lacking(result, SEARCH_ROUND) for result in results)]
        return list({cells[0].impl: cells for cells in starts if cells}.values())

    def to_verify(self) -> list[list[Cell]]:
        """Give the starts that --verify lacks. Servers take turns, so a drift falls on all."""
        shown = [x for x in dict.fromkeys([*self.tried[:1], self.base, self.best, self.lossy]) if x]
        rounds = range(SEARCH_ROUND + 1, SEARCH_ROUND + 1 + self._question.rounds)
        starts = (self._lacking(x, round) for round in rounds for x in shown if not x.failure)
        return list(filter(None, starts))

    def lossy_flags(self) -> dict[str, tuple[LossyFlag, list[BackendResult]]]:
        """Give those that the model can take, by name, with the lone layers that checked each."""
        return {
            flag.name: (flag, checked)
            for flag in self._engine.lossy
            if any(layer.kind in flag.kinds for layer in self._question.alternatives)
            if (checked := self._evidence.in_format(self._env, flag.kinds, flag.format))
        }

    def _search(self) -> None:
        fitting = {self._engine.pp_flag or "": str(self.stages)} if self.stages > 1 else {}
        if not (default := self._try(fitting)):
            self._remaining = fitting, list(self._guessed_changes())
            return
        failure = default.search.failure or ""
        remedy = next((x for words, x in self._engine.remedies.items() if words in failure), {})
        first = self._try(fitting | remedy | self._replacements(has_failed=bool(failure)))
        if not first or first.search.failure:
            return
        self.base = self.best = first
        changes = list(self._changes(first))
        for place, change in enumerate(changes):
            if self._goes_together(choices := self.best.choices | change):
                if not (trial := self._try(choices)):
                    self._remaining = self.best.choices, changes[place:]
                    return
                self.best = trial if self._beats(trial, self.best) else self.best
        if self.lossy_flags() and (trial := self._try(self._lossy_of(self.best.choices))):
            self.lossy = trial if self._beats(trial, self.best) else None

    def _lossy_of(self, choices: Choices) -> Choices:
        lossy = [flag for flag, _ in self.lossy_flags().values()]
        # In another format, only the default's kernels were checked.
        reset = {x.name for x in self._engine.flags if any(x.kind in own.kinds for own in lossy)}
        reset |= {TILES for flag in self._engine.flags if flag.is_tunable and flag.name in reset}
        kept = {name: value for name, value in choices.items() if name not in reset}
        return kept | {flag.name: flag.value for flag in lossy}

    def _replacements(self, *, has_failed: bool) -> Choices:
        """Give the fastest right backend for each default that must go, whatever that costs.

        It must if it is wrong, or if its server has failed and it could not run alone either.
        """
        found = {}
        for selector in self._selectors:
            default = selector.contest.default
            is_absent = default.fault or any(row.lacked_kernel for row in default.every_row)
            is_wrong = default.fault and default.fault.kind == "wrong"
            if (is_wrong or (has_failed and is_absent)) and (trial := selector.fastest()):
                found[selector.contest.flag.name] = trial.backend.value
        return found

    def _try(self, choices: Choices) -> ServerResult | None:
        """Give a server's result, or note that it is still to be measured."""
        result = self._stored(choices)
        if known := next((x for x in self.tried if x.impl == result.impl), None):
            return known
        self.lacking = self._lacking(result, SEARCH_ROUND)
        self.tried += [] if self.lacking else [result]
        return None if self.lacking else result

    def _stored(self, choices: Choices) -> ServerResult:
        impl = launch_name(self._vendor, choices)
        rows = [x for x in self._evidence.server_rows if (x.env, x.impl) == (self._env, impl)]
        return ServerResult(choices, impl, rows)

    def _lacking(self, result: ServerResult, round: int) -> list[Cell]:
        stored = {row.key for row in result.rows}
        steps = traced_steps(self._traffic) if round == SEARCH_ROUND else []
        cells = server_cells(self._traffic, steps, self._env, result.impl, round)
        return [cell for cell in cells if cell.key not in stored]

    def _beats(self, new: ServerResult, old: ServerResult) -> bool:
        if new.search.failure:
            return False
        ratios = [
            new.search.token_us(n)[0] / old.search.token_us(n)[0] for n in self._traffic.users
        ]
        is_gain = statistics.geometric_mean(ratios) < 1 / (1 + MARGIN)
        return is_gain and max(ratios) <= 1 + _MOST_LOSS

    def _goes_together(self, choices: Choices) -> bool:
        backends = {flag.name: self._engine.backend(flag, choices) for flag in self._engine.flags}
        values = {name: backend.value for name, backend in backends.items()}
        return all(backend.goes_with(values) for backend in backends.values())

    def _changes(self, default: ServerResult) -> Iterator[Choices]:
        """Give what is worth a start. Graphs are first: in a wait, no kernel gains."""
        facts, engine = default.search.facts, self._engine
        assert facts is not None
        if (tokens := _graph_tokens(default)) > facts.captured_tokens:
            yield from self._with_graphs(min(tokens, facts.step_tokens))
        for selector in self._selectors:
            for trial in selector.candidates():
                if self._may_show(selector.contest.default, trial, default):
                    yield {selector.contest.flag.name: trial.backend.value}
        yield from self._with_tiles()
        if engine.step_flag and facts.step_tokens < min(self._traffic.prompt_tokens, _LARGEST_STEP):
            yield {engine.step_flag: str(2 * facts.step_tokens)}

    def _guessed_changes(self) -> Iterator[Choices]:
        """Give what may be worth a start, before the default's server has shown what is."""
        yield from self._with_graphs(max(self._traffic.prefills))
        for selector in self._selectors:
            yield from (
                {selector.contest.flag.name: x.backend.value} for x in selector.candidates()
            )
        yield from self._with_tiles()

    def _with_graphs(self, tokens: int) -> Iterator[Choices]:
        if flag := self._engine.graph_flag:
            yield {flag: str(tokens)} | self._engine.with_graphs

    def _with_tiles(self) -> Iterator[Choices]:
        """Give the backend that reads the tuned tiles, unless it has a fault."""
        tiles = self._question.tiles
        if tiles and (tiles.env, tiles.gpu) == (self._env, self._evidence.run.gpu):
            for contest in (selector.contest for selector in self._selectors):
                for trial in contest.rivals:
                    if trial.backend.is_tunable and not trial.fault:
                        yield {contest.flag.name: trial.backend.value, TILES: "tuned"}

    def _may_show(self, old: BackendResult, new: BackendResult, default: ServerResult) -> bool:
        """Tell whether a backend saves more in some step than a server's noise would hide."""
        if old.fault or not default.steps:
            return True

        def whole_us(tokens: int) -> float:
            if phase_of(tokens) == "decode":
                users = min(self._traffic.users, key=lambda users: abs(users - tokens))
                return default.search.token_us(users)[0] * users
            step = max(default.steps, key=tokens_of)
            return device_us(step) * tokens / tokens_of(step)

        return any(
            (statistics.median(times) - statistics.median(new.device_us[tokens])) / self.stages
            > MARGIN * whole_us(tokens)
            for tokens, times in old.device_us.items()
        )


def _graph_tokens(default: ServerResult) -> int:
    """Give the size of step up to which the GPU waits for the host, or 0 if it never does.

    The host's time for a step hardly depends on its tokens, and the GPU's grows with them. The
    size is a power of two, so that the host's noise seldom changes it.
    """
    prefills = [row for row in default.steps if row.case.get("q") != 1]
    waits = [row.host_us or 0 for row in prefills if waits_for_host(row)]
    if not waits:
        return 0
    largest = max(prefills, key=tokens_of)
    even = max(waits) * tokens_of(largest) / device_us(largest)
    return min(tokens_of(largest), 2 ** math.ceil(math.log2(even)))
