"""Sum each backend's rows over the layers that its flag covers."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from narrowbench.harness.records.advice_request import AdviceRequest, AskedLayer
from narrowbench.harness.records.cases import parts_of
from narrowbench.harness.records.reasons import NOT_REACHED
from narrowbench.harness.records.results import Measurement, Run
from narrowbench.reports.analysis.advice.engines import Backend, EngineSpec, Flag
from narrowbench.reports.analysis.collate import collate, records
from narrowbench.reports.results.load import Results

FaultKind = Literal["wrong", "failed", "unsupported", "unfinished", "left out"]
_WORST_FIRST: list[FaultKind] = ["wrong", "failed", "unsupported", "unfinished", "left out"]
_KINDS: dict[str, FaultKind] = {"wrong": "wrong", "unsupported": "unsupported"}
# By the number of tokens, a time for each round.
Times = dict[int, list[float]]


@dataclass(frozen=True)
class Fault:
    """Why a backend cannot be advised, however fast it is."""

    kind: FaultKind
    reason: str | None = None
    layer: str | None = None
    tokens: int | None = None
    probe: str | None = None  # That it failed, if it was right on the timed inputs.
    doubt: str = ""  # Whose the fault is, if that is known or in doubt.
    caveats: tuple[str, ...] = ()  # That made it wrong, in a run from before caveats.


@dataclass(frozen=True, eq=False)
class BackendResult:
    """One backend on every layer of its flag. With a fault, it has no times."""

    backend: Backend
    fault: Fault | None = None
    device_us: Times = field(default_factory=dict)
    # By the number of tokens, then in the order of the layers.
    rows: dict[int, list[Measurement]] = field(default_factory=dict)

    @property
    def rounds(self) -> int:
        return min(map(len, self.device_us.values()), default=0)

    @property
    def every_row(self) -> list[Measurement]:
        return [row for rows in self.rows.values() for row in rows]

    @property
    def kernel_error(self) -> float | None:
        return max((row.kernel_error or 0 for row in self.every_row), default=None)

    @property
    def format_error(self) -> float | None:
        return max((row.format_error or 0 for row in self.every_row), default=None)

    def runs_as(self, other: "BackendResult") -> bool:
        """Tell whether both launch the same kernels, in the same tilings, on every layer."""
        mine, theirs = (
            [[kernel.tiling for kernel in r.kernels] for r in t.every_row] for t in (self, other)
        )
        return any(mine) and mine == theirs


@dataclass(frozen=True)
class FlagResults:
    """Every value of one flag, in one environment."""

    env: str
    flag: Flag
    layers: list[AskedLayer]
    default: BackendResult
    rivals: list[BackendResult]


class AdviceResults:
    """The rows of one run that `advise` made."""

    def __init__(self, results: Results, run: Run, engines: Mapping[str, EngineSpec]) -> None:
        assert run.question is not None
        self.question: AdviceRequest = run.question
        self.run = run
        self.engines = {e.name: engines[e.vendor] for e in run.environments if e.vendor in engines}
        self.gpu = next((p.gpu for p in results.processes if p.run == run.run and p.gpu), None)
        self.server_rows = [x for x in results.measurements if x.run == run.run and x.is_server]
        self._rows: dict[Hashable, list[Measurement]] = defaultdict(list)
        for row in sorted(results.measurements, key=lambda row: row.round):
            if row.run == run.run and row.role != "ceiling":
                self._rows[row.env, row.op, row.impl, row.parts.label].append(row)
        # A report does not rank a time that no GPU could reach, and neither does the advice.
        self._unranked: dict[Hashable, str | None] = {
            (row["env"], row["op"], row["impl"], row["case"]): row["unranked"]
            for row in records(collate(results))
            if row["run"] == run.run
        }

    def as_served(self, env: str) -> AdviceRequest:
        """Give the request with the shared expert fused, if this engine's default fuses it."""
        fused = [layer for layer in self.question.layers if layer.fusion == "fused"]
        defaults = (flag.default for flag in self.engines[env].flags if flag.kind == "moe")
        rows = [
            row
            for backend, layer in itertools.product(defaults, fused)
            for row in self._rows[self._key(env, backend, layer, self.question.steps[0])]
        ]
        return self.question.as_served(is_fused=any(row.status != "unsupported" for row in rows))

    def contests(self, env: str, last_round: int | None = None) -> list[FlagResults]:
        """Give the results of each flag in an environment, as they stood after `last_round`.

        A flag that is only for other GPUs is left out, unless all are.
        """
        question = self.as_served(env)
        trial = partial(self._trial, env, steps=question.steps, last_round=last_round)
        found = [
            FlagResults(
                env,
                flag,
                layers,
                trial(flag.default, layers),
                [trial(item, layers) for item in flag.rivals(question)],
            )
            for flag in self.engines[env].flags
            if (layers := flag.covered(question))
        ]
        found = [replace(x, rivals=list(filter(self._is_of_interest, x.rivals))) for x in found]
        here = [
            x for x in found if any(y.backend.runs_on(self.gpu) for y in (x.default, *x.rivals))
        ]
        return here or found

    def _is_of_interest(self, rival: BackendResult) -> bool:
        """Tell whether a rival was tried, or could be on this GPU."""
        return rival.backend.runs_on(self.gpu) or not rival.fault or rival.fault.kind != "left out"

    def in_format(self, env: str, kinds: Iterable[str], format: str) -> list[BackendResult]:
        """Give the default's result for each of these kinds of layer, had they this format.

        There are none unless each layer that the model has of them was timed in it.
        """
        question, found = self.question, []
        for kind in {layer.kind for layer in question.layers} & {*kinds}:
            own = (x for x in (*question.layers, *question.alternatives) if x.op and not x.fusion)
            layers = [x for x in own if (x.kind, x.format) == (kind, format)]
            if not (backend := layers and self.engines[env].default_for(layers[0])):
                return []
            found.append(self._trial(env, backend, layers, question.sample_steps))
        return [] if any(trial.fault for trial in found) else found

    def _key(self, env: str, backend: Backend, layer: AskedLayer, tokens: int) -> tuple[str, ...]:
        op = backend.op_for(layer)
        return env, op, backend.impls[op], parts_of(op, layer.at(tokens)).label

    def _trial(
        self,
        env: str,
        backend: Backend,
        layers: list[AskedLayer],
        steps: list[int],
        last_round: int | None = None,
    ) -> BackendResult:
        found: dict[int, list[list[Measurement]]] = defaultdict(list)
        faults: list[Fault] = []
        for tokens, layer in itertools.product(steps, layers):
            key = self._key(env, backend, layer, tokens)
            rows = [row for row in self._rows[key] if row.round <= (last_round or row.round)]
            # An interrupted run keeps the rounds that it finished.
            rows = [row for row in rows if row.cause != NOT_REACHED] or rows[:1]
            found[tokens].append(rows)
            for fault in _faults(rows, self._unranked.get(key)):
                faults.append(replace(fault, layer=layer.name, tokens=tokens))
        if faults:
            worst = min(faults, key=lambda fault: _WORST_FIRST.index(fault.kind))
            return BackendResult(backend, worst)

        device: Times = defaultdict(list)
        for tokens, by_layer in found.items():
            for one_round in zip(*by_layer, strict=False):
                device_us = _total(layers, (statistics.median(r.samples_us) for r in one_round))
                device[tokens].append(device_us)
        first = {tokens: [rows[0] for rows in by_layer] for tokens, by_layer in found.items()}
        return BackendResult(backend, None, dict(device), first)


def _faults(rows: list[Measurement], unranked: str | None) -> Iterator[Fault]:
    if not rows:
        yield Fault("left out")
    for row in rows:
        if row.cause == NOT_REACHED:
            yield Fault("unfinished", row.reason)
        elif row.status != "ok":
            reason, doubt = (str(row.cause), row.cause.blame) if row.cause else (None, "")
            kind = _KINDS.get(row.status, "failed")
            yield Fault(kind, reason, probe=row.probe, doubt=doubt, caveats=tuple(row.caveats))
        elif unranked:
            yield Fault("failed", f"not ranked: {unranked}")


def _total(layers: list[AskedLayer], times: Iterable[float]) -> float:
    return sum(layer.count * time for layer, time in zip(layers, times, strict=True))


def summed(every: Iterable[Times]) -> Times:
    """Add times up round by round, as far as all have rounds."""
    listed = list(every)
    return {
        tokens: list(map(sum, zip(*(times[tokens] for times in listed), strict=False)))
        for tokens in (listed[0] if listed else ())
    }
