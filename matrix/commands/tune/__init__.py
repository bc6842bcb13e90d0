"""`narrowbench tune`: find checked tiles for a model's experts, and write the engine's files."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from narrowbench import __version__
from narrowbench.harness.records.tile_jobs import TuningJob
from narrowbench.harness.records.tiles import RECORD_FILE
from narrowbench.matrix.base import source, terminal
from narrowbench.matrix.base.errors import NoGpuError, UsageError
from narrowbench.matrix.base.workspace import workspace
from narrowbench.matrix.commands.tune import output, steps
from narrowbench.matrix.commands.tune.evaluator import TileEvaluator
from narrowbench.matrix.commands.tune.findings import TunedLayer
from narrowbench.matrix.commands.tune.layers import TuningPlan
from narrowbench.matrix.commands.tune.workers import TileWorkers, TuningSetup
from narrowbench.matrix.execution import store
from narrowbench.matrix.execution.gpus import claim, find_gpus
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.execution.worker import WorkerSite
from narrowbench.matrix.runners.choice import choose_runners, parse_interpreters
from narrowbench.reports.results.writing import require_plain, write_files


def tune(plan: TuningPlan, execution: ExecutionOptions, rounds: int) -> None:
    start, folder = time.monotonic(), store.choose_folder(execution.out, resume=False)
    output.require_free(folder, [RECORD_FILE])
    require_plain(folder, output.LOG_FILE)
    with open_setup(plan, execution, partial(output.keep_log, folder)) as setup:
        folder.mkdir(parents=True, exist_ok=True)
        setup.keep_log("")  # A folder that cannot be written to fails now.
        # One for the search, one for each round, and one for the proof.
        with closing(TileWorkers(setup, rounds + 2)) as workers:
            evaluator = TileEvaluator(workers)
            layers = [steps.open_layer(evaluator, target) for target in plan.targets]
            output.require_free(folder, _paths(layers))
            files = _find_tiles(evaluator, layers, rounds)
            facts = {
                "narrowbench_version": __version__,
                "model": plan.model,
                "env": plan.spec.envs[0].name,
                "seed": execution.seed,
                "seconds": round(time.monotonic() - start, 1),
            }
    rejected = list(evaluator.rejected.values())
    record = output.record(facts, layers, rejected, list(files))
    # Each appears whole or not at all, since a server may be watching the folder.
    texts = files | {RECORD_FILE: record}
    write_files(folder, {name: text.encode() for name, text in texts.items()})
    output.show(plan, layers, rejected, folder, list(files))


@contextmanager
def open_setup(
    plan: TuningPlan, execution: ExecutionOptions, keep_log: Callable[[str], None]
) -> Iterator[TuningSetup]:
    """Build the environment, then claim the GPU, and give what a tuning worker needs."""
    spec, (env,) = plan.spec, plan.spec.envs
    interpreters = parse_interpreters(execution.pythons, execution.runner, spec.resolve, [env])
    if spec.device == "cpu" and not interpreters:
        raise UsageError(f"{env.name}'s kernels need a GPU, so --device cpu can tune nothing")
    try:
        gpus = find_gpus(spec.device, execution.gpu)
    except NoGpuError as error:
        raise NoGpuError(
            f"tune measures on a GPU, but {error.__cause__ or error}. --dry-run needs none."
        ) from error
    if len(gpus) > 1:
        raise UsageError("tune takes one GPU")
    gpu = gpus[0] if gpus else None
    runner = choose_runners(execution.runner, spec.locks, interpreters, gpu, terminal.say)[env.name]
    terms = TuningJob(
        vendor=plan.engine.vendor,
        adapter=plan.adapter,
        device=spec.device,
        seed=execution.seed,
        jobs=execution.jobs,
        timeout_s=execution.timeout_s,
    )
    with workspace() as stage:
        source.stage_harness(stage)
        spec.stage(stage, spec.plan)
        installation = runner.install(stage, terminal.say)  # Triton needs no further downloads.
        terminal.say(f"{env.name}: {runner.kind} runner")
        with claim(gpu, terminal.say):
            yield TuningSetup(WorkerSite(runner, installation, stage, gpu), terms, keep_log)


def _paths(layers: list[TunedLayer]) -> list[str]:
    schedules = [layer.found.schedule for layer in layers]
    paths = [path for schedule in schedules for path in (schedule.up_path, schedule.down_path)]
    if len(set(paths)) < len(paths):
        raise UsageError(f"the engine reads one file for two of these layers: {', '.join(paths)}")
    return paths


def _find_tiles(evaluator: TileEvaluator, layers: list[TunedLayer], rounds: int) -> dict[str, str]:
    """Give the files, by their paths. There are none if nothing is gained."""
    counts = [count for layer in layers for count in layer.counts]
    for layer in layers:
        terminal.say(f"Searching the tiles of the {layer.name}")
        steps.check_default(evaluator, layer.counts)
        steps.search_tiles(evaluator, layer.counts)
    terminal.say("Checking the finalists")
    steps.check_finalists(evaluator, counts)
    for turn in range(rounds):
        terminal.say(f"Timing the winners against the default: round {turn + 1} of {rounds}")
        steps.retime(evaluator, counts, turn)
    steps.drop_rejected(evaluator, counts)
    for layer in layers:
        steps.confine(evaluator, layer.counts)
    steps.drop_rejected(evaluator, counts)
    for layer in layers:
        steps.require_right_defaults(evaluator, layer)
    if not any(count.span for count in counts):
        return {}
    # A layer that gains nothing gets a file too, since the folder may hide the engine's own.
    files = {path: text for layer in layers for path, text in layer.schedule.files().items()}
    terminal.say("Loading the files in a fresh process")
    steps.prove(evaluator, layers, files)
    return files
