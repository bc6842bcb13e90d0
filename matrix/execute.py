"""`narrowbench run`: plan, measure each environment, then report."""

import signal
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from harness.records.cells import Cell, Device
from harness.records.results import FAILURES, METHODS, Measurement, PlannedEnvironment, Run
from matrix import __version__, paths, source, store, terminal
from matrix.config import Environment, load_matrix, load_suites
from matrix.errors import NoGpuError
from matrix.gpus import HostGpu, choose_gpu
from matrix.locks import Lock, read_lock
from matrix.plan import Selection, make_plan
from matrix.runners.choice import choose_runners, parse_interpreters
from matrix.supervisor import Context, Supervisor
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
    baselines: list[str] = field(default_factory=list)
    verbose: bool = False


def execute(options: RunOptions) -> int:
    """Give the exit status. Every option is validated before anything is built or written."""
    matrix, device = load_matrix(), options.selection.device
    envs = matrix.select(options.envs)
    plan = make_plan(matrix, load_suites(), envs, options.selection)
    envs = [env for env in envs if any(cell.env == env.name for cell in plan)]
    locks = {env.name: read_lock(env) for env in envs}
    require_baselines(options.baselines, plan)
    interpreters = parse_interpreters(options.pythons, options.runner, matrix, envs)
    folder = options.out or store.default_folder()
    store.require_unused(folder)
    gpu = _gpu(device, options.gpu)
    runners = choose_runners(options.runner, envs, locks, interpreters, gpu, terminal.say)

    with _workspace() as workspace, _signals_interrupt():
        stage = workspace / "stage"
        run = _describe_run(plan, envs, locks, device, gpu, source.stage_harness(stage))
        results = store.Store(folder, run, locks)
        progress, interrupted = terminal.RunProgress(len(plan), verbose=options.verbose), False
        context = Context(
            run=run,
            matrix=matrix,
            store=results,
            stage=stage,
            gpu=gpu,
            timeout_s=options.timeout_s,
            on_row=progress.advance,
            echo=progress.echo,
        )
        try:
            with progress:
                for name, lock in locks.items():
                    progress.begin(name, runners[name].kind)
                    if failure := Supervisor(context, name, lock, runners[name]).run():
                        terminal.say(f"{name} could not run: {failure}")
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


@contextmanager
def _workspace() -> Iterator[Path]:
    # Not under /tmp, which some Docker installations cannot mount.
    parent = paths.cache_root() / "work"
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextmanager
def _signals_interrupt() -> Iterator[None]:
    """Clean up after a scheduler's SIGTERM or a closed terminal just as after Ctrl-C."""
    # A signal that is being ignored, as under nohup, stays so.
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
