"""One cell: inputs, prepare, check, time, check again, probe."""

import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from narrowbench.harness.adapters import Adapter, Prepared
from narrowbench.harness.base.inputs import digest
from narrowbench.harness.base.poison import poison_outputs
from narrowbench.harness.checking import shortcuts
from narrowbench.harness.checking.guard import Guard
from narrowbench.harness.checking.probing import ProbeError, Prober, ProbeSite, ProbeVerdict
from narrowbench.harness.checking.trials import Subject, failing, guarded, plain, seeded
from narrowbench.harness.judges import WrongResultError, accuracy
from narrowbench.harness.measuring.bench import Bench
from narrowbench.harness.measuring.memory import DeviceMemory
from narrowbench.harness.operations import OPERATIONS, weight_cache
from narrowbench.harness.operations.problem import InputChange, Problem
from narrowbench.harness.records.cells import UnsupportedError
from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.operations.description import LIVE_ARGUMENTS
from narrowbench.harness.records.reasons import Reason
from narrowbench.harness.records.results import Measurement, Status
from narrowbench.harness.records.text import error_text
from narrowbench.harness.timing import Timing
from narrowbench.harness.timing.host_costs import host_costs
from narrowbench.harness.timing.work import Work, observe

# Errors that say that a kernel could not be had, in CUDA's words and in FlashInfer's.
_ABSENCES = {
    "PTX was compiled with an unsupported toolchain": "old-driver",
    "JIT compilation is disabled via FLASHINFER_DISABLE_JIT": "not-prebuilt",
    "Artifact not found locally": "no-cubins",
}
_PLANS_TIMED = 9


@dataclass(frozen=True)
class _Shared:
    """What rivals on one case share."""

    key: Any
    problem: Problem
    digest: str
    fresh: dict[str, InputChange] = field(default_factory=dict)


class Measurer:
    """Measures cells in turn. `announce` gets what is known of one, in case the process dies."""

    def __init__(
        self,
        bench: Bench,
        announce: Callable[[Measurement], None],
        *,
        lift_gates: bool = False,
        seed: int = 0,
        faults: dict[str, Reason] | None = None,
        guard: Guard | None = None,
        has_compat: bool = False,
    ) -> None:
        self._bench, self._announce, self._lift_gates = bench, announce, lift_gates
        self._seed, self._guard, self._has_compat = seed, guard, has_compat
        self._prober = Prober(seed, faults or {}, self._announce_probe, bench.is_usable)
        self._memory = DeviceMemory(bench.device)
        self._shared: _Shared | None = None
        self._row: Measurement
        # Whether the last cell's fault holds for every cell of its variant.
        self.fails_all_shapes = False

    def measure(self, row: Measurement, adapter: Adapter, *, probed: bool = False) -> Measurement:
        """Fill in `row`. Whatever the kernel does, short of ending the process, gives a status.

        With `probed`, an earlier round has run the probes.
        """
        start, self._row, self.fails_all_shapes = time.perf_counter(), row, False
        self._settle(adapter, probed=probed or row.role == "ceiling")
        self._memory.collect()
        self._note(*(self._guard.notes if self._guard else ()))
        return replace(self._row, wall_s=round(time.perf_counter() - start, 4))

    def _settle(self, adapter: Adapter, *, probed: bool) -> None:
        try:
            return self._fill(status="ok", **_figures(self._check_and_time(adapter, probed=probed)))
        except UnsupportedError as refusal:
            return self._end("unsupported", refusal.reason)
        except WrongResultError as fault:
            self._row = _with_errors(self._row, fault.found)
            self._end("wrong", fault.reason)
            if isinstance(fault, ProbeError):
                self._fill(probe=fault.probe)
                self.fails_all_shapes = fault.fails_all_shapes
        except Exception as error:
            message = error_text(error)
            if absences := [code for words, code in _ABSENCES.items() if words in message]:
                return self._end("unsupported", Reason(absences[0]))
            traceback.print_exc()
            self._end("error", Reason.of("error", message=message))
        # A faulty kernel may have written anywhere, and must not get the next one blamed.
        self._forget_case()
        return weight_cache.forget()

    def _end(self, status: Status, cause: Reason) -> None:
        """Give the row its outcome. Only a row with a time has caveats."""
        self._row = replace(self._row.ended(status, cause), caveats=[], caveats_passed=[])

    def _check_and_time(self, adapter: Adapter, *, probed: bool) -> Timing:
        shared = self._admit(adapter)
        before = shortcuts.live_storages() if adapter.is_users else None
        subject = Subject.prepare(adapter, shared.problem, self._guard)
        kernel = subject.kernel
        self._fill(library=kernel.library, tuned=kernel.tuned, dispatched=kernel.dispatched)
        needs_compat = kernel.is_newer_ptx and self._has_compat
        self._fill(lacked_kernel=kernel.lacked_kernel, needs_compat=needs_compat)
        self._note(*_notes(kernel))
        self._judge_first_call(subject)
        if before is not None:
            self._look_for_widened_weights(subject, before)
        site = ProbeSite(self._row, adapter, subject)
        early = self._prober.for_cell(site) if shared.problem.probes_first else None
        self._try_fresh(subject, shared, "fresh-before", is_users=adapter.is_users)

        timing = self._time(subject)
        if kernel.plan:
            self._fill(plan_us=_plan_us(kernel.plan, subject))

        self._try_fresh(subject, shared, "fresh-after", is_users=adapter.is_users)
        if digest(*shared.problem.operands) != shared.digest:
            raise WrongResultError(Reason("changed-inputs"))
        verdicts = [early or self._prober.for_cell(site)]
        if not probed:
            verdicts += self._prober.for_kernel(site, _work_of(subject, timing))
        self._record(verdicts)
        if self._guard:
            self._guard.require_no_fault()
        return timing

    def _record(self, verdicts: list[ProbeVerdict]) -> None:
        self._note(*(note for verdict in verdicts for note in verdict.notes))
        met = {name for verdict in verdicts for name in verdict.caveats}
        probed = {name for verdict in verdicts for name in verdict.caveats_probed}
        self._fill(caveats=sorted(met), caveats_passed=sorted(probed - met))

    def _admit(self, adapter: Adapter) -> _Shared:
        row = self._row
        self._fill(op_revision=OPERATIONS[row.op].revision)
        self._note(
            *adapter.needs.admit(row.case, self._bench.capability, lift_gates=self._lift_gates)
        )
        if self._shared is None or self._shared.key != (row.op, row.case):
            self._forget_case()
            self._memory.trim()
            problem = OPERATIONS[row.op].build(row.case, self._bench.device)
            self._shared = _Shared((row.op, row.case), problem, digest(*problem.operands))
        self._row = _with_problem(self._row, self._shared.problem, self._shared.digest)
        self._fill(check_seed=self._seed)
        self._note(*self._shared.problem.notes)
        self._announce(self._row)
        return self._shared

    def _judge_first_call(self, subject: Subject) -> None:
        with failing(step="first-call"):
            raw = subject.run()
            if self._guard:
                self._guard.require_no_fault()
            output = subject.kernel.decode(raw)
            found = subject.problem.judge(output)
        self._row = _with_accuracy(self._row, output, found, subject.problem)
        poison_outputs(raw)

    def _look_for_widened_weights(self, subject: Subject, before: dict[int, Any]) -> None:
        held = [x for address, x in shortcuts.live_storages().items() if address not in before]
        if unranked := shortcuts.widened_weights(subject, held):
            self._fill(unranked=unranked)
            self._note(f"not ranked: {unranked}")

    def _try_fresh(self, subject: Subject, shared: _Shared, step: str, *, is_users: bool) -> None:
        if step not in shared.fresh:
            shared.fresh[step] = shared.problem.fresh(seeded(self._seed, step, subject.device))
        arguments = describe(self._row.op).arguments if is_users else ()
        live = ", ".join(name for name in arguments if name in LIVE_ARGUMENTS)
        with failing(step=step, **({"live": live} if live else {})):
            subject.try_change(shared.fresh[step])

    def _time(self, subject: Subject) -> Timing:
        with guarded(self._guard):
            timing = self._bench.timer(subject.kernel.run)
            if self._guard and (replaced := self._guard.restore()):
                raise WrongResultError(Reason.of("replaces-function", name=replaced[0]))
        with failing(step="last-timed-call"):
            subject.judge(plain(timing.last_result))
        self._note(*timing.notes)
        if self._bench.gpu:
            costs = host_costs(lambda: poison_outputs(subject.call()), timing)
            self._note(*costs)
            self._fill(host_bound=bool(costs))
        return replace(timing, last_result=None)

    def _forget_case(self) -> None:
        self._shared = None
        self._prober.built.clear()

    def _announce_probe(self, name: str | None) -> None:
        self._announce(replace(self._row, probe=name))

    def _fill(self, **fields: Any) -> None:
        self._row = replace(self._row, **fields)

    def _note(self, *notes: str) -> None:
        self._fill(notes=list(dict.fromkeys([*self._row.notes, *notes])))


def _plan_us(plan: Callable[[], None], subject: Subject) -> float:
    """Time an engine's planning on the wall clock, since the host does most of it."""
    times = []
    for _ in range(_PLANS_TIMED):
        subject.synchronize()
        start = time.perf_counter()
        plan()
        subject.synchronize()
        times.append(time.perf_counter() - start)
    return round(statistics.median(times) * 1e6, 1)


def _work_of(subject: Subject, timing: Timing) -> Work:
    if timing.kernels:
        return Work.of(timing.kernels)
    return observe(subject.device, [(bool, lambda: poison_outputs(subject.call()))])[0]


def _figures(timing: Timing) -> dict[str, Any]:
    names = "samples_us", "host_us", "kernels", "clocks_before", "clocks_after", "rest_s", "joules"
    return {name: getattr(timing, name) for name in names}


def _notes(kernel: Prepared) -> list[str]:
    untuned = ["no tuned configuration for this GPU and shape"] if kernel.tuned is False else []
    dispatched = [f"dispatched to {kernel.dispatched}"] if kernel.dispatched else []
    return [*dispatched, *kernel.notes, *untuned]


def _with_problem(row: Measurement, problem: Problem, input_digest: str) -> Measurement:
    return replace(
        row,
        input_digest=input_digest,
        flops=problem.flops,
        bytes_moved=problem.bytes_moved,
        input_bytes=problem.input_bytes,
        output_bytes=sum(problem.judge.output_sizes),
        math_dtype=problem.math_dtype,
        format_error=problem.format_error,
    )


def _with_errors(row: Measurement, found: accuracy.Errors | None) -> Measurement:
    if found is None:
        return row
    return replace(
        row, kernel_error=found.whole, worst_row_error=found.row, worst_element_error=found.element
    )


def _with_accuracy(
    row: Measurement, output: Any, found: accuracy.Errors, problem: Problem
) -> Measurement:
    row = _with_errors(row, found)
    if problem.products is None:
        return row
    reference, unquantized = problem.products
    return replace(
        row,
        calc_diff=accuracy.calc_diff(output, unquantized),
        residual_sketch=accuracy.residual_sketch(output, reference),
    )
