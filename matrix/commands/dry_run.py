"""`narrowbench run --dry-run`: say what a run would do. It writes nothing, and needs no GPU."""

from collections import Counter
from pathlib import Path

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.text import counted, slow_lines
from narrowbench.matrix.base import source, terminal
from narrowbench.matrix.base.errors import SetupError, UsageError
from narrowbench.matrix.catalog.environments.locks import Lock
from narrowbench.matrix.catalog.environments.release_locks import LINUX
from narrowbench.matrix.catalog.environments.vendors import Environment
from narrowbench.matrix.catalog.gpus import GpuModel
from narrowbench.matrix.commands.gpu_support import kernels_on
from narrowbench.matrix.execution import resuming, store
from narrowbench.matrix.execution.gpus import find_gpus
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.execution.slurm import Cluster
from narrowbench.matrix.planning.run_spec import RunSpec
from narrowbench.matrix.runners.choice import builder, parse_interpreters
from narrowbench.matrix.runners.kinds import IMAGE_RUNNERS
from narrowbench.matrix.runners.recipe import base_image
from narrowbench.reports.results.files import RUN_FILE, run_file
from narrowbench.reports.tables.table import Table

# A lock's markers may ask for these too. They are those of the images.
_MARKERS = LINUX | {"python_version": "3.12", "python_full_version": "3.12.0"}


def preview(
    spec: RunSpec, execution: ExecutionOptions, cluster: Cluster | None, on: GpuModel | None = None
) -> list[Cell]:
    """Show what a run would do, and give the cells that it would start with.

    Refuse what it would refuse, as far as that shows without a GPU.
    """
    folder = store.choose_folder(execution.out, resume=execution.resume)
    if spec.device == "cpu":
        find_gpus(spec.device, execution.gpu)
    submission = [_submission(spec, execution, cluster)] if cluster else []
    cells = _unfinished(spec, folder) if run_file(folder).exists() else spec.plan
    tables = [
        kernels_on(on, spec, cells) if on else _cell_table(cells),
        _file_table(spec, folder),
        environment_table(spec, execution, {cell.env for cell in cells}, on_cluster=bool(cluster)),
    ]
    terminal.show_tables([table for table in tables if table.rows])
    for line in (*submission, *slow_lines(spec.slow_left_out), _tally(spec, cells, folder)):
        terminal.say(line)
    return cells


def environment_table(
    spec: RunSpec, execution: ExecutionOptions, needed: set[str], *, on_cluster: bool = False
) -> Table:
    """Tabulate what would be installed for each needed environment."""
    interpreters = parse_interpreters(execution.pythons, execution.runner, spec.resolve, spec.envs)
    kinds = _runner_kinds(execution.runner, may_use_docker=spec.device == "cuda" and not on_cluster)
    setups = [
        [env.name, kind, work]
        for env in spec.envs
        if env.name in needed
        for kind, work in _setups(env, spec.locks.get(env.name), kinds, interpreters)
    ]
    choice = "The run takes docker if that can reach the GPU, and else venv."
    caption = choice * any(kind == "docker" != execution.runner for _, kind, _ in setups)
    headers = ["Environment", "Runner", "What a run would do first"]
    return Table("Environments", headers, setups, caption=caption)


def _submission(spec: RunSpec, execution: ExecutionOptions, cluster: Cluster) -> str:
    if execution.gpu is not None:
        raise UsageError("--gpu contradicts --slurm, where each job is given its GPU")
    options = cluster.sbatch_options(spec.device) | {"time": str(cluster.minutes)}
    words = (f"--{name}" + f"={value}" * (value is not True) for name, value in options.items())
    return f"It would submit an array of up to {cluster.jobs} to Slurm, with {' '.join(words)}."


def _unfinished(spec: RunSpec, folder: Path) -> list[Cell]:
    if unlocked := [env.name for env in spec.envs if env.name not in spec.locks]:
        raise UsageError(f"cannot resume {folder}: it has no lock of {unlocked[0]}")
    # `reopen` mends the files that it is told are this command's own, but never the plan.
    _, times = resuming.reopen(folder, spec.describe(None, source.identify_harness()), RUN_FILE)
    return spec.round_policy.lacking(spec.plan, times, folder)


def _runner_kinds(asked: str, *, may_use_docker: bool) -> list[str]:
    """Give the runners that the run might take.

    Only a trial container can settle `auto`, so both are shown.
    """
    return [asked] if asked != "auto" else ["docker"] * may_use_docker + ["venv"]


def _setups(
    env: Environment, lock: Lock | None, kinds: list[str], interpreters: dict[str, Path]
) -> list[tuple[str, str]]:
    locking = f"If the index has it, lock it, starting from {(env.modelled_on or env).name}."
    if python := interpreters.get(env.name):
        return [("existing", f"{'' if lock else locking} Use {python}, and install nothing.")]
    if lock is None:
        return [(kind, f"{locking} Then download and install its packages.") for kind in kinds]
    return [(kind, _building(env, lock, kind)) for kind in kinds]


def _building(env: Environment, lock: Lock, kind: str) -> str:
    try:
        runner = builder(kind, env.name, lock)
        if runner.is_built():
            return f"Nothing: {runner.location} is built."
    except SetupError as error:
        return f"It is not available here: {error}"
    pins = lock.pins(_MARKERS)
    chief = ", ".join(f"{name} {pins[name]}" for name in env.libraries if name in pins)
    work = f"Download {counted(len(pins), 'package')}" + f" ({chief})" * bool(chief)
    work += f" and the image {base_image().partition('@')[0]}" * (kind in IMAGE_RUNNERS)
    if build := lock.source_build:
        work += f", compile {', '.join(build.packages)}"
    return f"{work}, and build {runner.location}."


def _cell_table(cells: list[Cell]) -> Table:
    rounds = Counter((cell.key[:-1], cell.role) for cell in cells)
    rows = [
        [env, suite, op, case, impl + f" ({role})" * (role != "contender"), str(count)]
        for ((env, suite, op, case, impl), role), count in rounds.items()
    ]
    headers = ["Environment", "Suite", "Operation", "Case", "Implementation", "Rounds"]
    caption = "To see which kernels a GPU supports, add --on and its name to `run --dry-run`."
    return Table("Cells", headers, rows, (5,), caption * bool(rows))


def _file_table(spec: RunSpec, folder: Path) -> Table:
    rows = [[name, str(len(data))] for name, data in spec.user_files.items()]
    return Table(f"Your files, for {folder / store.USER_FOLDER}", ["File", "Bytes"], rows, (1,))


def _tally(spec: RunSpec, cells: list[Cell], folder: Path) -> str:
    count = len({cell.key[:-1] for cell in cells})
    opening = "That is round 1. " * all(cell.round == 1 for cell in cells)
    further = f"{opening}A backend that may win" if spec.question else "A noisy cell"
    extra = f"{further} would get up to {spec.max_rounds} rounds. " * bool(cells)
    return (
        f"Dry run: {counted(len(cells), 'measurement')} of {counted(count, 'cell')} "
        f"would go to {folder}. "
        f"{extra * (spec.max_rounds > spec.plan[-1].round)}Nothing was written."
    )
