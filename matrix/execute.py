"""Measure a plan, one worker at a time, into a results folder."""

import itertools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from harness.records.cells import Cell, Device
from harness.records.results import Method, PlannedEnvironment, PlannedModel, Run
from matrix import __version__, source, store, terminal
from matrix.config import Environment, Matrix
from matrix.errors import NoGpuError, UsageError
from matrix.gpus import HostGpu, choose_gpu
from matrix.launching import workspace
from matrix.locks import Lock, read_lock
from matrix.progress import RunProgress
from matrix.runners.choice import choose_runners, parse_interpreters
from matrix.selection import Where
from matrix.supervisor import Context, Supervisor
from matrix.tensor_files import StoredTensor, stage_tensors

INTERRUPTED = 130


@dataclass(frozen=True, kw_only=True)
class Order:
    """What to measure."""

    matrix: Matrix
    envs: list[Environment]
    resolve: Callable[[str], str]  # Gives an environment's full name.
    plan: list[Cell]
    device: Device
    method: Method
    lift_gates: bool = False
    tensors: list[StoredTensor] = field(default_factory=list)
    models: list[PlannedModel] = field(default_factory=list)


@dataclass(frozen=True)
class Outcome:
    folder: Path
    interrupted: bool


def execute(order: Order, where: Where) -> Outcome:
    """Every option is validated before anything is built or written."""
    envs, plan = order.envs, order.plan
    locks = {env.name: read_lock(env) for env in envs}
    interpreters = parse_interpreters(where.pythons, where.runner, order.resolve, envs)
    folder = where.out or store.default_folder()
    store.require_unused(folder)
    gpu = find_gpu(order.device, where.gpu)
    runners = choose_runners(where.runner, envs, locks, interpreters, gpu, terminal.say)

    with workspace() as stage:
        run = _describe_run(order, locks, gpu, source.stage_harness(stage))
        stage_tensors(order.tensors, [cell.case for cell in plan], stage)
        progress = RunProgress(len(plan), verbose=where.verbose)
        context = Context(
            run=run,
            matrix=order.matrix,
            store=store.Store(folder, run, locks),
            stage=stage,
            gpu=gpu,
            timeout_s=where.timeout_s,
            # A CPU run compiles nothing.
            compile_jobs=where.jobs if gpu else where.jobs or 0,
            on_row=progress.advance,
            on_compiling=progress.compiling,
            echo=progress.echo,
        )
        supervisors = {
            env.name: Supervisor(context, env, locks[env.name], runners[env.name]) for env in envs
        }
        try:
            with progress:
                for (turn, name), cells in itertools.groupby(plan, lambda c: (c.round, c.env)):
                    progress.begin(name, runners[name].kind, turn, plan[-1].round)
                    if failure := supervisors[name].run(cells):
                        terminal.say(f"{name} could not run: {failure}")
        except KeyboardInterrupt:
            terminal.say("Interrupted. The finished cells are kept.")
            return Outcome(folder, interrupted=True)
    return Outcome(folder, interrupted=False)


def find_gpu(device: Device, requested: str | None) -> HostGpu | None:
    if requested is not None and device == "cpu":
        raise UsageError("--gpu contradicts --device cpu")
    try:
        return choose_gpu(requested) if device == "cuda" else None
    except NoGpuError as error:
        raise NoGpuError(
            f"cannot benchmark without a GPU: {error}. "
            "For the CPU demo, run `nox` or `narrowbench run torch --device cpu`."
        ) from error


def _describe_run(
    order: Order, locks: dict[str, Lock], gpu: HostGpu | None, harness: source.Harness
) -> Run:
    return Run(
        run=uuid.uuid4().hex[:12],
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        narrowbench_version=__version__,
        narrowbench_commit=source.commit(),
        harness_digest=harness.digest,
        harness_files=harness.files,
        device=order.device,
        gpu=gpu.name if gpu else None,
        method=order.method,
        lift_gates=order.lift_gates,
        environments=[
            PlannedEnvironment(
                name=env.name,
                vendor=env.vendor,
                version=env.version,
                lock_digest=locks[env.name].digest,
                libraries=env.libraries,
            )
            for env in order.envs
        ],
        plan=order.plan,
        models=order.models,
    )
