"""`advise --verify`: start the real engine with each command line, on a cut-down model."""

from dataclasses import replace
from pathlib import Path

from narrowbench.harness.records.engine_steps import EngineJob, TracedStep
from narrowbench.harness.records.jsonl import plain
from narrowbench.matrix.base import source, terminal
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.base.workspace import workspace
from narrowbench.matrix.catalog.checkpoints.cutting import CutModel
from narrowbench.matrix.commands.advice_files import read_verification, write_verification
from narrowbench.matrix.execution.gpus import find_gpus
from narrowbench.matrix.execution.store import writing_to
from narrowbench.matrix.execution.tasks import WorkerFailedError, run_task
from narrowbench.matrix.execution.where import Where
from narrowbench.matrix.planning.order import Order
from narrowbench.matrix.runners import HostGpu, Runner
from narrowbench.matrix.runners.choice import choose_runners, parse_interpreters
from narrowbench.reports.analysis.advice.advising import advise
from narrowbench.reports.analysis.advice.checks import Start, Verification, wanted_steps
from narrowbench.reports.analysis.advice.engines import Settings
from narrowbench.reports.analysis.advice.trials import Evidence

# A process is one sample. A default that has no rival needs no interval.
_STARTS = 3


def verify(order: Order, where: Where, evidence: Evidence, model: CutModel, folder: Path) -> None:
    """Each start is stored as it ends. A resumed run keeps those that worked."""
    gpu = next(iter(find_gpus(order.device, where.gpu)), None)
    interpreters = parse_interpreters(where.pythons, where.runner, order.resolve, order.envs)
    runners = choose_runners(where.runner, order.locks, interpreters, gpu, terminal.say)
    vendors = {env.name: env.vendor for env in order.envs}
    with writing_to(folder), workspace() as stage:
        source.stage_harness(stage)
        earlier = read_verification(evidence, folder)
        found = Verification(
            run=evidence.run.run,
            blocks=model.blocks,
            counts=model.counts,
            starts=[start for start in (earlier.starts if earlier else []) if not start.failure],
        )
        for engine in (engine for engine in advise(evidence).engines if engine.launches[0].steps):
            count = _STARTS if len(engine.launches) > 1 else 1
            for turn, launch in ((n, x) for n in range(count) for x in engine.launches):
                own = found.of(engine.env, launch)
                if len(own) > turn or any(start.failure for start in own):
                    continue
                terminal.say(f"{engine.env}: start {turn + 1} of {count}, {launch.purpose} flags")
                job = EngineJob(
                    vendor=vendors[engine.env],
                    config=model.config,
                    side_files=model.side_files,
                    arguments=launch.settings.arguments,
                    variables=launch.settings.variables,
                    steps=wanted_steps(evidence, engine.env, launch),
                )
                start, log = _start(engine.env, job, runners[engine.env], stage, gpu, where)
                with (folder / "logs" / f"{engine.env}.verify.log").open("a") as file:
                    file.write(scrub(log))
                found = replace(found, starts=[*found.starts, start])
                write_verification(found, folder)


def _start(
    env: str, job: EngineJob, runner: Runner, stage: Path, gpu: HostGpu | None, where: Where
) -> tuple[Start, str]:
    start = Start(env=env, settings=Settings(job.variables, job.arguments), steps=[])
    function = "harness.worker.engine_steps:run_engine"
    try:
        answer = run_task(runner, stage, function, plain(job), gpu=gpu, timeout_s=where.timeout_s)
    except SetupError as error:
        log = error.log if isinstance(error, WorkerFailedError) else ""
        return replace(start, failure=scrub(str(error))), log
    return replace(start, steps=[TracedStep(**record) for record in answer.records]), answer.log
