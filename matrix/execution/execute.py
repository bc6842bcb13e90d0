"""Measure a run's plan into a results folder, with one worker at a time on each GPU."""

import errno
import itertools
import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.host_capacity import process_capacity
from narrowbench.harness.records.text import counted, slow_lines
from narrowbench.matrix.base import source, terminal
from narrowbench.matrix.base.errors import NarrowbenchError, SetupError
from narrowbench.matrix.base.workspace import workspace
from narrowbench.matrix.catalog.environments.vendors import Environment
from narrowbench.matrix.execution import duration, store
from narrowbench.matrix.execution.gpus import claim, find_gpus
from narrowbench.matrix.execution.installing import install
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.execution.pool import WorkerPool
from narrowbench.matrix.execution.progress import RunProgress
from narrowbench.matrix.execution.release_check import require_adapters_fit
from narrowbench.matrix.execution.scheduler import Scheduler
from narrowbench.matrix.execution.server_starts import ServerStarts
from narrowbench.matrix.execution.supervisor import Context, Setup, Supervisor
from narrowbench.matrix.planning.gpu_split import split
from narrowbench.matrix.planning.run_spec import RunSpec
from narrowbench.matrix.runners import HostGpu, Installation, Runner
from narrowbench.matrix.runners.choice import choose_runners, parse_interpreters
from narrowbench.reports.results.files import run_file

INTERRUPTED = 130
HOW_TO_RESUME = "The finished cells are kept; add --resume --out {} to run the rest."
_POLL_S = 0.5
_BYTES_FOR_A_COMPILER = 4 << 30


@dataclass(frozen=True)
class RunOutcome:
    folder: Path
    interrupted: bool


def execute(
    spec: RunSpec, execution: ExecutionOptions, job: tuple[int, int] | None = None
) -> RunOutcome:
    """Measure what the folder lacks. Every option is validated before anything is built or written.

    `job` is the index and the size of a Slurm array, whose jobs share the folder.
    """
    interpreters = parse_interpreters(execution.pythons, execution.runner, spec.resolve, spec.envs)
    folder = (
        execution.out
        if job and execution.out
        else store.choose_folder(execution.out, resume=execution.resume)
    )
    gpus = find_gpus(spec.device, execution.gpu)
    if spec.needs_one_gpu and len(gpus) > 1:
        terminal.say(f"These times are added up, so only {gpus[0].label} is used.")
        gpus = gpus[:1]
    first = gpus[0] if gpus else None
    runners = choose_runners(execution.runner, spec.locks, interpreters, first, terminal.say)
    cells = split(spec.plan, job[1])[job[0]] if job else spec.plan
    try:
        with workspace() as stage:
            run = spec.describe(first.name if first else None, source.stage_harness(stage))
            spec.stage(stage, cells)
            require_adapters_fit(
                spec, runners, first, stage, run.harness_digest, verbose=execution.verbose
            )
            opened = store.open_store(
                folder, spec, run, resume=execution.resume, job=job and job[0]
            )
            with opened as results:
                times, policy = results.times, spec.round_policy
                # The split comes first, so that a resumed run gives each card the same shapes.
                split_up = itertools.zip_longest(gpus, split(cells, len(gpus) or 1))
                shares = [pair for pair in split_up if policy.lacking(pair[1], times, folder)]
                if done := sum(cell.key in times for cell in cells):
                    terminal.say(f"Resuming {folder}: {done} of {len(cells)} cells are finished.")
                _measure(spec, execution, results, runners, stage, shares)
    except KeyboardInterrupt:
        if not run_file(folder).exists():
            raise
        terminal.say(f"Interrupted. {HOW_TO_RESUME.format(folder)}")
        return RunOutcome(folder, interrupted=True)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        cause = f"a disk is full ({error}). {HOW_TO_RESUME.format(folder)}"
        raise NarrowbenchError(cause) from error
    return RunOutcome(folder, interrupted=False)


def _measure(
    spec: RunSpec,
    execution: ExecutionOptions,
    results: store.Store,
    runners: dict[str, Runner],
    stage: Path,
    shares: list[tuple[HostGpu | None, list[Cell]]],
) -> None:
    times = results.times
    planned = sum(cell.key not in times for _, share in shares for cell in share)
    progress = RunProgress(planned, verbose=execution.verbose)
    context = Context(
        matrix=spec.matrix,
        store=results,
        stage=stage,
        timeout_s=execution.timeout_s,
        # A CPU run compiles nothing, and its workers start quickly.
        compile_jobs=execution.jobs if spec.device == "cuda" else execution.jobs or 0,
        workers=len(shares),
        seed=execution.seed,
        progress=progress,
        stop=threading.Event(),
    )
    policy = spec.round_policy
    lacking = [cell for _, own in shares for cell in policy.lacking(own, times, results.folder)]
    needed = policy.environments(spec.plan, lacking)
    with progress, ThreadPoolExecutor(len(shares) or 1) as pool:
        # Nothing is downloaded or built while a GPU is held.
        setups = {
            env.name: Setup(
                env,
                spec.locks[env.name],
                runners[env.name],
                _install(env, spec, runners[env.name], shares[0][0], context),
            )
            for env in spec.envs
            if env.name in needed
        }
        for line in slow_lines(spec.slow_left_out):
            terminal.say(line)
        if shares and (gpu := shares[0][0]):
            due = [cell for _, share in shares for cell in share if cell.key not in times]
            _announce_duration(context, setups, gpu, due, spec)
        try:
            lanes = {pool.submit(_run_share, context, setups, *share, spec) for share in shares}
            while lanes:
                # A signal that lands on another thread is handled only when this one wakes.
                ended, lanes = wait(lanes, timeout=_POLL_S, return_when=FIRST_EXCEPTION)
                for lane in ended:
                    lane.result()
        finally:
            context.stop.set()


def _install(
    env: Environment, spec: RunSpec, runner: Runner, gpu: HostGpu | None, context: Context
) -> Installation | str:
    """Give the installation, or why there is none."""
    try:
        return install(env, spec.locks[env.name], runner, context.stage, gpu, context.progress.echo)
    except SetupError as error:
        terminal.say(f"{env.name} could not run: {error}")
        return str(error)


def _announce_duration(
    context: Context, setups: dict[str, Setup], gpu: HostGpu, cells: list[Cell], spec: RunSpec
) -> None:
    supervisors = {name: Supervisor(context, x, gpu, WorkerPool()) for name, x in setups.items()}

    def cost_s(cell: Cell) -> float:
        return duration.measuring_s(cell) if supervisors[cell.env].may_run(cell) else 0.0

    uncompiled = [
        cell
        for name, supervisor in supervisors.items()
        for cell in supervisor.uncompiled(c for c in cells if c.env == name and cost_s(c))
    ]
    if spec.question and spec.searches_servers and cells:
        servers = duration.usual_servers(
            spec.question, len(setups), verifies=spec.verifies, compiles=bool(uncompiled)
        )
    else:  # With the lone layers finished, their rows tell which are to come.
        servers = list(map(duration.server_time, spec.likely_servers(context.store.folder)))
    context.progress.expect_servers(servers)
    cores = context.compile_jobs or process_capacity(_BYTES_FOR_A_COMPILER)
    context.progress.expect(cells, cost_s, duration.compiling_s(uncompiled, cores), context.workers)


def _run_share(
    context: Context,
    setups: dict[str, Setup],
    gpu: HostGpu | None,
    share: list[Cell],
    spec: RunSpec,
) -> None:
    pool, policy = WorkerPool(), spec.round_policy
    supervisors = {name: Supervisor(context, own, gpu, pool) for name, own in setups.items()}
    rounds, cap, times = spec.plan[-1].round, spec.max_rounds, context.store.times

    def take_turn(cells: list[Cell]) -> None:
        name, turn = cells[0].env, cells[0].round
        place = f"{setups[name].runner.kind} runner"
        place += f" on {gpu.label}" if gpu and context.workers > 1 else ""
        if cells[0].is_server:
            place += f", start {turn} of the server {cells[0].impl}"
        elif turn > rounds:
            place += f", round {turn} of at most {cap}, for {counted(len(cells), *policy.label)}"
        elif rounds > 1:
            place += f", round {turn} of {rounds}"
        context.progress.begin(name, place)
        if failure := supervisors[name].run(cells):
            terminal.say(f"{name} could not run: {failure}")

    with claim(gpu, terminal.say, context.stop), closing(pool):
        likely = partial(spec.likely_servers, context.store.folder)
        servers = ServerStarts(context, supervisors, pool, gpu, likely)
        scheduler = Scheduler(context, supervisors, pool, cap, servers)
        due = [cell for cell in share if cell.key not in times]
        for turn in scheduler.turns(due):
            take_turn(turn)
        while extra := policy.next_cells(share, times, context.store.folder):
            context.progress.extend(extra)
            for turn in scheduler.turns(extra):
                take_turn(turn)
