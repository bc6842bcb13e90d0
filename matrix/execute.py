"""`narrowbench run`: plan, measure each environment, then report."""

import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from harness.records.cells import Cell, Device
from harness.records.results import FAILURES, METHODS, Measurement, PlannedEnvironment, Run
from matrix import __version__, source, store, terminal
from matrix.config import Environment, load_matrix, load_suites
from matrix.errors import NoGpuError
from matrix.gpus import HostGpu, choose_gpu
from matrix.launching import workspace
from matrix.locks import Lock, read_lock
from matrix.plan import make_plan
from matrix.runners.choice import choose_runners, parse_interpreters
from matrix.selection import Selection
from matrix.supervisor import Context, Supervisor
from matrix.tensor_files import stage_tensors
from reports import summary
from reports.baselines import require_baselines
from reports.collate import collate
from reports.load import load_results
from reports.render import RENDERERS, write_reports

INTERRUPTED = 130


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    envs: list[str]
    selection: Selection
    out: Path | None = None
    runner: str = "auto"
    pythons: list[str] = field(default_factory=list)
    gpu: str | None = None
    timeout_s: float = 900
    lift_gates: bool = False
    baselines: list[str] = field(default_factory=list)
    verbose: bool = False


def execute(options: RunOptions) -> int:
    """Give the exit status. Every option is validated before anything is built or written."""
    matrix, device = load_matrix(), options.selection.device
    envs = matrix.select(options.envs)
    planned = make_plan(matrix, load_suites(), envs, options.selection)
    plan = planned.cells
    envs = [env for env in envs if any(cell.env == env.name for cell in plan)]
    locks = {env.name: read_lock(env) for env in envs}
    require_baselines(options.baselines, plan)
    interpreters = parse_interpreters(options.pythons, options.runner, matrix, envs)
    folder = options.out or store.default_folder()
    store.require_unused(folder)
    gpu = _gpu(device, options.gpu)
    runners = choose_runners(options.runner, envs, locks, interpreters, gpu, terminal.say)

    with workspace() as stage:
        run = _describe_run(plan, envs, locks, device, gpu, source.stage_harness(stage))
        stage_tensors(planned.tensors, [cell.case for cell in plan], stage)
        results = store.Store(folder, run, locks)
        progress, interrupted = terminal.RunProgress(len(plan), verbose=options.verbose), False
        context = Context(
            run=run,
            matrix=matrix,
            store=results,
            stage=stage,
            gpu=gpu,
            timeout_s=options.timeout_s,
            lift_gates=options.lift_gates,
            on_row=progress.advance,
            echo=progress.echo,
        )
        try:
            with progress:
                for env in envs:
                    runner = runners[env.name]
                    progress.begin(env.name, runner.kind)
                    if failure := Supervisor(context, env, locks[env.name], runner).run():
                        terminal.say(f"{env.name} could not run: {failure}")
        except KeyboardInterrupt:
            interrupted = True
            terminal.say("Interrupted. The finished cells are kept.")

    rows = _report(folder, options.baselines)
    return INTERRUPTED if interrupted else exit_status(rows)


def exit_status(rows: list[Measurement]) -> int:
    if any(row.status in FAILURES for row in rows):
        return 1
    asked_for = [row for row in rows if row.role == "contender"] or rows
    if not any(row.status == "ok" for row in asked_for):
        terminal.say("Nothing could be measured: no implementation supports these cases here.")
        return 1
    return 0


def _gpu(device: Device, requested: str | None) -> HostGpu | None:
    try:
        return choose_gpu(requested) if device == "cuda" else None
    except NoGpuError as error:
        raise NoGpuError(
            f"cannot benchmark without a GPU: {error}. "
            "For the CPU demo, run `nox` or `narrowbench run torch --device cpu`."
        ) from error


def _describe_run(
    plan: list[Cell],
    envs: list[Environment],
    locks: dict[str, Lock],
    device: Device,
    gpu: HostGpu | None,
    harness_digest: str,
) -> Run:
    return Run(
        run=uuid.uuid4().hex[:12],
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        narrowbench_version=__version__,
        narrowbench_commit=source.commit(),
        harness_digest=harness_digest,
        device=device,
        gpu=gpu.name if gpu else None,
        method=METHODS[device],
        environments=[
            PlannedEnvironment(
                name=env.name,
                vendor=env.vendor,
                version=env.version,
                lock_digest=locks[env.name].digest,
                libraries=env.libraries,
            )
            for env in envs
        ],
        plan=plan,
    )


def _report(folder: Path, baselines: list[str]) -> list[Measurement]:
    results = load_results([folder])
    written = write_reports(results, list(RENDERERS), folder, baselines)
    frame = collate(results)
    terminal.show_tables(summary.summary_tables(frame, baselines))
    for line in (*summary.warnings(results, frame), summary.tally(frame), f"Report: {written[0]}"):
        terminal.say(line)
    return results.measurements
