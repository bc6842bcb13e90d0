"""Which probes an implementation gets, and where. A verdict is kept for the cells that follow.

Each implementation gets every probe, at a few small shapes. A library may switch kernels by
shape, so each further kernel that a timed cell launches gets the chief ones again, at that cell.
The host sends the smallest cells first.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import torch

from narrowbench.harness.adapters import Adapter
from narrowbench.harness.checking import overruns, repeats, scales, shape_probes, shortcuts
from narrowbench.harness.checking.caveats import CaveatMetError, bounded, caveat_of
from narrowbench.harness.checking.trials import Subject, seeded
from narrowbench.harness.judges import RemarkError, WrongResultError
from narrowbench.harness.operations import OPERATIONS
from narrowbench.harness.operations.problem import InputChange, Probe, Problem
from narrowbench.harness.records.cases import Case, shape_text
from narrowbench.harness.records.caveats import Caveat
from narrowbench.harness.records.cells import Cell, UnsupportedError
from narrowbench.harness.records.probe_cells import (
    probe_cells,
    with_other_values,
    with_partial_tile,
)
from narrowbench.harness.records.reasons import Reason
from narrowbench.harness.records.text import error_text
from narrowbench.harness.timing.work import Work, observe

_Built = dict[Hashable, InputChange | Problem]


class ProbeError(WrongResultError):
    def __init__(self, reason: Reason, *, fails_all_shapes: bool = False) -> None:
        super().__init__(reason)
        self.probe = str(reason.fields["probe"])
        self.fails_all_shapes = (
            fails_all_shapes  # Whether it holds for the implementation's other kernels too.
        )


@dataclass
class ProbeVerdict:
    """What some probes found."""

    notes: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # Those that the kernel met.
    caveats_probed: list[str] = field(default_factory=list)
    fault: Reason | None = None
    # Of an implementation: the kernel that took every value probe, if a small shape selected one.
    signature: Hashable = None


@dataclass(frozen=True)
class ProbeSite:
    """A kernel, prepared for a case."""

    cell: Cell
    adapter: Adapter
    subject: Subject

    def caveat(self, probe: str) -> Caveat | None:
        return caveat_of(self.cell, self.adapter, self.subject.kernel, probe)


class Prober:
    def __init__(
        self,
        seed: int,
        faults: dict[str, Reason],
        announce: Callable[[str | None], None],
        is_usable: Callable[[], bool],
    ) -> None:
        """Start with the faults that are already known.

        `announce` gets the name of each probe as it starts, in case the process dies in it.
        """
        self._seed, self._announce, self._is_usable = seed, announce, is_usable
        self._verdicts: dict[Hashable, ProbeVerdict] = {
            key: ProbeVerdict(fault=reason) for key, reason in faults.items()
        }
        self._found = ProbeVerdict()
        # What has been built for the current case, for its rivals.
        self.built: _Built = {}

    def for_cell(self, site: ProbeSite) -> ProbeVerdict:
        """Run the probes that every cell gets. Raise if one fails."""
        self._found = ProbeVerdict()
        self._values(site, ("cell",), self.built)
        if site.adapter.is_users:
            self._same_work(site)
        return self._found

    def for_kernel(self, site: ProbeSite, work: Work) -> Iterator[ProbeVerdict]:
        """Give the verdicts on the implementation and on this kernel. Raise if either is wrong."""
        variant = site.cell.variant_key
        key = variant, work.signature
        whole, own = (variant, self._implementation), (key, self._kernel)
        # Preparing another shape would discard what was compiled for this one.
        steps = [own, whole] if site.subject.kernel.per_shape else [whole, own]
        for name, examine in steps:
            if name not in self._verdicts:
                self._verdicts[name] = self._examine(examine, site, work)
            verdict = self._verdicts[name]
            if verdict.fault:
                raise ProbeError(verdict.fault, fails_all_shapes=name == variant)
            yield verdict

    def _examine(
        self, examine: Callable[[ProbeSite, Work], Hashable], site: ProbeSite, work: Work
    ) -> ProbeVerdict:
        self._found = ProbeVerdict()
        try:
            return replace(self._found, signature=examine(site, work))
        except ProbeError as fault:
            return ProbeVerdict(fault=fault.reason)
        finally:
            self._announce(None)

    def _implementation(self, timed: ProbeSite, work: Work) -> Hashable:
        small, per_shape = None, timed.subject.kernel.per_shape
        for name, cell in probe_cells(timed.cell).items():
            if small and per_shape:
                break
            site = self._at_shape(name, cell, timed, {})
            if site and not small:
                small = site
                self._small(site)
                signature = observe(site.subject.device, [(bool, site.subject.call)])[0].signature
        if not small:
            self._small(timed)
        if timed.adapter.is_users:
            self._users_arguments(small or timed)
        return signature if small else work.signature

    def _users_arguments(self, site: ProbeSite) -> None:
        """Probe what a user's function does with its arguments before the timed call."""
        with self._probe("changed-scales", site):
            scales.require_layout_only(site.adapter, site.subject)
            scales.require_no_stale_scales(site.adapter, site.subject)
        for name, cell in with_other_values(site.cell, site.adapter.named_arguments):
            if other := self._at_shape(name, cell, site, {}):
                self._values(other, ("implementation",), {}, only=name.removeprefix("other-"))

    def _small(self, site: ProbeSite) -> None:
        self._values(site, ("cell", "implementation", "kernel"), {})
        subject = site.subject
        with self._probe("lookalike-inputs", site):
            for change in shortcuts.lookalikes(subject, self._generator("lookalike-inputs", site)):
                subject.try_change(change)
        self._same_work(site)
        if subject.problem.is_random:
            with self._probe("every-call", site):
                repeats.judge_every_call(subject)
        if not subject.kernel.per_shape:
            self._first_call("strided-rows", site, shape_probes.with_strided_rows(subject.problem))

    def _kernel(self, site: ProbeSite, work: Work) -> None:
        # Each call of a random kernel needs a whole verdict, so those are made at a small shape.
        if not site.subject.problem.is_random:
            with self._probe("every-call", site):
                repeats.judge_every_call(site.subject)
                self._repeat_probes(site)
        if site.subject.kernel.captured:
            with self._probe("graph-replay", site):
                repeats.judge_replays(site.subject, self._generator("graph-replay", site))
        known = self._verdicts.get(site.cell.variant_key)
        if known and known.signature == work.signature:
            return
        self._values(site, ("kernel",), self.built)
        if not site.subject.kernel.per_shape and (ragged := with_partial_tile(site.cell)):
            self._at_shape("partial-tile", ragged, site, self.built)

    def _repeat_probes(self, site: ProbeSite) -> None:
        for probe in site.subject.problem.probes:
            if probe.is_repeated:
                problem = self._trial(probe, site, self.built)
                assert isinstance(problem, Problem)
                repeats.judge_every_call(Subject.prepare(site.adapter, problem, site.subject.guard))

    def _values(
        self, site: ProbeSite, kinds: tuple[str, ...], built: _Built, only: str | None = None
    ) -> None:
        taken: set[str] = set()
        for probe in site.subject.problem.probes:
            is_due = probe.each in kinds and only in (None, probe.name)
            is_legal = probe.name not in site.subject.kernel.skipped_probes
            fits = site.adapter.needs.takes({**site.cell.case, **probe.case})
            is_wanted = is_due and is_legal and fits and probe.instead_of not in taken
            if is_wanted and self._try(probe, self._trial(probe, site, built), site):
                taken.add(probe.name)

    def _trial(self, probe: Probe, site: ProbeSite, built: _Built) -> InputChange | Problem:
        if probe.name not in built:
            built[probe.name] = probe.make(self._generator(probe.name, site))
        return built[probe.name]

    def _try(self, probe: Probe, trial: InputChange | Problem, site: ProbeSite) -> bool:
        """Say whether the kernel took the probe and passed it."""
        trial = bounded(trial, site.caveat(probe.name))
        site = replace(site, cell=replace(site.cell, case={**site.cell.case, **probe.case}))
        with self._probe(probe.name, site):
            if isinstance(trial, InputChange):
                site.subject.try_change(trial)
                return True
            with self._refusable(probe.name, site) if probe.case else nullcontext():
                subject = Subject.prepare(site.adapter, trial, site.subject.guard)
                subject.judge(subject.run())
                if trial.renew:
                    subject.try_change(trial.renew(self._generator(f"{probe.name} again", site)))
            return True
        return False

    def _same_work(self, site: ProbeSite) -> None:
        with self._probe("same-work", site):
            shortcuts.require_same_work(site.subject, self._generator("same-work", site))

    def _at_shape(self, name: str, cell: Cell, timed: ProbeSite, built: _Built) -> ProbeSite | None:
        def build(case: Case) -> Problem:
            if (key := tuple(case.items())) not in built:
                built[key] = OPERATIONS[cell.op].build(case, timed.subject.device)
            problem = built[key]
            assert isinstance(problem, Problem)
            return problem

        try:
            case, problem = shape_probes.fitted(cell.case, timed.adapter.needs, build)
        except UnsupportedError:
            return None
        return self._first_call(name, replace(timed, cell=replace(cell, case=case)), problem)

    def _first_call(self, name: str, site: ProbeSite, problem: Problem) -> ProbeSite | None:
        """Give the kernel as prepared for this problem, or None if it refuses it."""
        with self._probe(name, site):
            with self._refusable(name, site):
                subject = Subject.prepare(site.adapter, problem, site.subject.guard)
                raw = subject.run()
            subject.judge(raw)
            # torch.compile would trace the margins, and compile again.
            if not subject.kernel.per_shape:
                overruns.require_writes_in_bounds(subject)
            return replace(site, subject=subject)
        return None

    @contextmanager
    def _refusable(self, name: str, site: ProbeSite) -> Iterator[None]:
        """Let a kernel refuse a shape or a layout by raising anything."""
        try:
            yield
        except (WrongResultError, RemarkError, CaveatMetError):
            raise
        except Exception as error:
            if not self._is_usable():
                raise
            print(f"{site.cell.impl} refuses the probe {name}: {error_text(error)}")
            raise UnsupportedError(error_text(error)) from error

    @contextmanager
    def _probe(self, name: str, site: ProbeSite) -> Iterator[None]:
        place = {"step": "probe", "probe": name, "shape": shape_text(site.cell.parts.sizes)}
        caveat = site.caveat(name)
        self._found.caveats_probed += [caveat.name] if caveat else []
        self._announce(name)
        try:
            yield
        except RemarkError as remark:
            self._found.notes.append(str(remark))
        except UnsupportedError:
            self._found.notes.append(f"refuses the probe {name}")
        except CaveatMetError as met:
            self._found.caveats.append(met.caveat.name)
        except WrongResultError as fault:
            if caveat is None or caveat.bound:
                raise ProbeError(fault.reason.adding(**place)) from None
            self._found.caveats.append(caveat.name)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise ProbeError(Reason.of("raised", message=error_text(error), **place)) from error

    def _generator(self, name: str, site: ProbeSite) -> torch.Generator:
        return seeded(self._seed, name, site.subject.device)
