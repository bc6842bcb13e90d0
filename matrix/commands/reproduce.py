"""`narrowbench reproduce`: run a results folder's plan again, from its own locks."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.results import (
    METHODS,
    TIMERS,
    Cache,
    PlannedEnvironment,
    Power,
    Run,
)
from narrowbench.harness.records.text import counted
from narrowbench.matrix.base import paths, terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.matrix.catalog.environments.locks import stored_lock
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix, load_matrix
from narrowbench.matrix.catalog.inputs import tensor_files
from narrowbench.matrix.catalog.inputs.tensor_files import StoredTensor
from narrowbench.matrix.catalog.user_kernels.discovery import (
    find_kernels,
    kernel_sources,
    with_kernels,
)
from narrowbench.matrix.commands import trust
from narrowbench.matrix.commands.advise.files import write_advice
from narrowbench.matrix.commands.compare import show_comparison
from narrowbench.matrix.commands.run import write_report
from narrowbench.matrix.execution.execute import INTERRUPTED, execute
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.execution.store import USER_FOLDER
from narrowbench.matrix.planning.rounds import choose_cap, in_rounds, require_within_limit
from narrowbench.matrix.planning.run_spec import RunSpec
from narrowbench.matrix.runners.choice import parse_interpreters
from narrowbench.reports.analysis.advice.server_results import choices_of
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.compare import as_reproduction, compare
from narrowbench.reports.compare.sides import Side, find_environment, side_of
from narrowbench.reports.results.load import load_results
from narrowbench.reports.results.run_sets import members

# An original of one round has no interval, so the repeat must supply the noise.
_ROUNDS_FOR_AN_INTERVAL = 3


@dataclass(frozen=True)
class Repeat:
    folder: Path
    original: Side
    spec: RunSpec

    @property
    def code(self) -> list[Path]:
        """Give the stored files that a worker would run."""
        results = self.original.results
        return [
            results.folders[run.run] / USER_FOLDER / name
            for run in results.runs.values()
            for name in kernel_sources(run.user_files)
        ]


def open_repeat(
    folder: Path, rounds: int | None, inputs: list[str], max_rounds: int | None = None
) -> Repeat:
    """Read and validate a results folder. Nothing in it is run or installed."""
    original = side_of(Report(load_results([folder])))
    run = original.run
    homes = [(own, original.results.folders[own.run]) for own in original.results.runs.values()]
    files = {k: v for own, home in homes for k, v in trust.stored_files(own, home).items()}
    matrix = with_kernels(load_matrix(), find_kernels(files))
    first_round = [cell for cell in run.plan if cell.round == 1]
    _require_known(run, first_round, matrix)
    stored_rounds = max(cell.round for cell in run.plan)
    if not (rounds or max_rounds) and stored_rounds > 1 and run.max_rounds:
        # The cap carries over. Which cells need it is for the repeat's own noise to say.
        max_rounds = max(run.max_rounds, stored_rounds)
        require_within_limit(len(first_round) * max_rounds)
    rounds = rounds or (stored_rounds if stored_rounds > 1 else _ROUNDS_FOR_AN_INTERVAL)
    spec = RunSpec(
        matrix=matrix,
        envs=_environments(run, matrix),
        locks={
            env.name: stored_lock(home / "locks" / f"{env.name}.txt", env.name, env.lock_digest)
            for own, home in homes
            for env in own.environments
        },
        resolve=lambda name: find_environment(run, name).name,
        plan=in_rounds(first_round, rounds),
        max_rounds=choose_cap(rounds, max_rounds, run.device),
        device=run.device,
        method=run.method,
        lift_gates=_lifted_gates(original),
        models=run.models,
        question=run.question and replace(run.question, rounds=max(rounds, 2)),
        verifies=any(row.is_server and row.round > 1 for row in original.results.measurements),
        tensors=_tensors(first_round, inputs),
        user_files=files,
    )
    return Repeat(folder, original, spec)


def announce(repeat: Repeat, execution: ExecutionOptions) -> bool:
    """Say what would be installed and run. Tell whether any package is in no built-in lock."""
    spec = repeat.spec
    given = parse_interpreters(execution.pythons, execution.runner, spec.resolve, spec.envs)
    cells = counted(sum(cell.round == 1 for cell in spec.plan), "cell")
    rounds = counted(spec.plan[-1].round, "round")
    terminal.say(
        f"This repeats {cells} in {rounds}, on {'a CPU' if spec.device == 'cpu' else 'a GPU'}."
    )
    if spec.searches_servers:
        again = ". The advised ones start again, to verify them" * spec.verifies
        terminal.say(f"Then real servers start, for one to three minutes each{again}.")
    for name in given:
        terminal.say(f"{name} uses your interpreter, and installs nothing.")
    locks = {name: lock for name, lock in spec.locks.items() if name not in given}
    return trust.announce(spec.matrix, locks, repeat.code)


def reproduce(repeat: Repeat, execution: ExecutionOptions, threshold: float, form: str) -> int:
    """Run the plan again, and compare it with the original. Give the exit status."""
    originals = {folder.resolve() for folder in (repeat.folder, *members(repeat.folder))}
    if execution.resume and (execution.out is None or execution.out.resolve() in originals):
        raise UsageError("--resume needs --out, with the folder of the repeat")
    outcome = execute(repeat.spec, execution)
    again = side_of(write_report(outcome.folder, []))
    terminal.say(f"Report: {outcome.folder / 'report.md'}")
    for path in write_advice(outcome.folder)[:1]:
        terminal.say(f"Advice: {path}")
    if outcome.interrupted:
        return INTERRUPTED
    comparison = compare(repeat.original, again, threshold)
    return show_comparison(comparison, as_reproduction(comparison), form)


def _require_known(run: Run, cells: list[Cell], matrix: Matrix) -> None:
    """Refuse a plan that names what this narrowbench lacks, since the folder may be anyone's."""
    if not cells:
        raise UsageError("the run's plan has no first round")
    envs, impls = {env.name for env in run.environments}, {cell.impl for cell in cells}
    for cell in cells:
        if cell.is_server:
            _require_known_server(run, cell, is_alone=len(impls) == 1)
        elif cell.impl not in matrix.implementations.get(cell.op, {}):
            raise UsageError(
                f"the plan has {cell.impl} for {cell.op}, which this narrowbench lacks; it was "
                f"made by {run.narrowbench_version}, commit {run.narrowbench_commit or 'unknown'}"
            )
        if cell.env not in envs:
            raise UsageError(f"the plan names {cell.env!r}, which is not one of its environments")
    method = run.method
    is_known = method.timer in TIMERS and method.cache in get_args(Cache)
    if not (is_known and method.power in get_args(Power)) and method != METHODS["cpu"]:
        raise UsageError(f"this narrowbench cannot measure with {method}")


def _require_known_server(run: Run, cell: Cell, *, is_alone: bool) -> None:
    """Refuse any flag that `advise` could not give, since one might open a port or run code."""
    vendor = next((env.vendor for env in run.environments if env.name == cell.env), "")
    engine = load_engines().engines.get(vendor)
    if not (engine and is_alone and run.question and run.question.files):
        raise UsageError(f"the plan has the server {cell.impl}, but not as a run of one model")
    for flag, value in choices_of(cell.impl).items():
        if not engine.has_choice(flag, value):
            raise UsageError(f"the plan's server has {flag} {value}, which `advise` never gives")


def _environments(run: Run, matrix: Matrix) -> list[Environment]:
    envs: list[Environment] = []
    for planned in run.environments:
        env = Environment(
            vendor=planned.vendor,
            version=planned.version,
            label=planned.name.partition("+")[2],
            is_default=False,
            requires=[],
            libraries=planned.libraries,
            implementations=[],
            folder=paths.RECIPES / f"{planned.vendor}-{planned.version}",  # For the evidence.
            ptx_cuda=_ptx_cuda(planned, matrix),
        )
        if env.name != planned.name or not re.fullmatch(r"[a-z0-9][\w.+-]*", env.name, re.ASCII):
            raise UsageError(f"{planned.name!r} is not the name of an environment")
        envs.append(env)
    return envs


def _ptx_cuda(planned: PlannedEnvironment, matrix: Matrix) -> str | None:
    """Give the pin's `ptx_cuda`, or for any other release that of the vendor's default."""
    if (vendor := matrix.vendors.get(planned.vendor)) is None:
        return None
    return vendor.versions.get(planned.version, vendor.versions[vendor.default]).ptx_cuda


def _lifted_gates(side: Side) -> bool:
    """Tell whether the run lifted the hardware gates.

    The first release left the option out of the run's record, but noted it in the rows.
    """
    notes = (note for row in side.results.measurements for note in row.notes)
    return side.run.lift_gates or any(note.startswith("hardware gate lifted") for note in notes)


def _tensors(cells: list[Cell], inputs: list[str]) -> list[StoredTensor]:
    """Find the cells' tensors in the files of `--inputs`.

    Results hold only the names of a user's tensors.
    """
    texts = (text for given in inputs for text in tensor_files.split_inputs(given))
    tensors = [tensor for text in texts for tensor in tensor_files.select(text)]
    tensor_files.require_distinct(tensors)
    for case in (cell.case for cell in cells if "tensor" in cell.case):
        if not any(tensor.fields.items() <= case.items() for tensor in tensors):
            raise UsageError(
                f"the run used the tensor {case['tensor']} of {case.get('inputs')}; "
                "give that file with --inputs"
            )
    return tensors
