"""`advise --verify`: start the real engine with each command line, on a cut-down model."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from narrowbench.harness.records.engine_steps import EngineJob, TracedStep
from narrowbench.harness.records.jsonl import plain
from narrowbench.harness.records.text import counted
from narrowbench.matrix.base import source, terminal
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.base.workspace import workspace
from narrowbench.matrix.catalog.models.truncation import CutModel
from narrowbench.matrix.commands.advise.files import read_verification, write_verification
from narrowbench.matrix.execution.gpus import find_gpus
from narrowbench.matrix.execution.installing import install
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.execution.pool import pool_size
from narrowbench.matrix.execution.store import writing_to
from narrowbench.matrix.execution.tasks import Answer, run_tasks_in_turn
from narrowbench.matrix.execution.worker import WorkerSite
from narrowbench.matrix.planning.run_spec import RunSpec
from narrowbench.matrix.runners.choice import choose_runners, parse_interpreters
from narrowbench.reports.analysis.advice.backend_results import AdviceResults
from narrowbench.reports.analysis.advice.command_lines import advise
from narrowbench.reports.analysis.advice.engines import ServerSettings
from narrowbench.reports.analysis.advice.findings import CommandLine, EngineAdvice
from narrowbench.reports.analysis.advice.verification import (
    Start,
    Verification,
    runs_flashinfer,
    wanted_steps,
)

# A process is one sample. A default that has no rival needs no interval.
_STARTS = 3
_BYTES_BESIDE_WEIGHTS = 5 << 30  # A context, the KV cache and the kernels' workspaces.
_FUNCTION = "harness.worker.engine_steps:run_engine"
_STEPS = TypeAdapter(list[TracedStep])


def verify(
    spec: RunSpec,
    execution: ExecutionOptions,
    evidence: AdviceResults,
    model: CutModel,
    folder: Path,
) -> None:
    """Start each engine with each of its command lines, and time its steps.

    Each start is stored as it ends. A resumed run keeps those that worked.
    """
    gpu = next(iter(find_gpus(spec.device, execution.gpu)), None)
    interpreters = parse_interpreters(execution.pythons, execution.runner, spec.resolve, spec.envs)
    runners = choose_runners(execution.runner, spec.locks, interpreters, gpu, terminal.say)
    envs = {env.name: env for env in spec.envs}
    with writing_to(folder), workspace() as stage:
        source.stage_harness(stage)
        earlier = read_verification(evidence, folder)
        found = Verification(
            run=evidence.run.run,
            blocks=model.blocks,
            counts=model.counts,
            starts=[start for start in (earlier.starts if earlier else []) if not start.failure],
        )
        for engine in advise(evidence).engines:
            env, at_once = engine.env, _engines_at_once(evidence, model, execution)
            if not engine.launches[0].steps:
                terminal.say(f"{env}: not verified, since its default has no time to compare with")
                continue
            runner, lock = runners[env], spec.locks[env]
            installation = install(envs[env], lock, runner, stage, gpu, terminal.say)
            site = WorkerSite(runner, installation, stage, gpu)
            while due := _due(engine, found):
                jobs = next_batch(
                    [_job(evidence, env, envs[env].vendor, model, x) for x in due], at_once
                )
                terminal.say(f"{env}: starting {counted(len(jobs), 'engine')}, of {len(due)} to go")
                for start, log in _starts(env, jobs, site, execution.timeout_s):
                    with (folder / "logs" / f"{env}.verify.log").open("a") as file:
                        file.write(scrub(log))
                    if start.failure and len(jobs) > 1:
                        at_once = (
                            1  # The others may have left it no memory, so it tries again alone.
                        )
                    else:
                        found = replace(found, starts=[*found.starts, start])
                        write_verification(found, folder)


def next_batch(jobs: list[EngineJob], at_once: int) -> list[EngineJob]:
    """Pick those that start together, in even batches. One that autotunes needs a quiet GPU."""
    batches = len(jobs) if any(job.autotunes for job in jobs) else math.ceil(len(jobs) / at_once)
    return jobs[: math.ceil(len(jobs) / batches)]


def _engines_at_once(evidence: AdviceResults, model: CutModel, execution: ExecutionOptions) -> int:
    memory = evidence.gpu.memory_bytes if evidence.gpu else None
    on_gpu = (memory or 0) // (model.weight_bytes + _BYTES_BESIDE_WEIGHTS)
    return max(1, min(on_gpu, pool_size(execution.jobs)))


def _due(engine: EngineAdvice, found: Verification) -> list[CommandLine]:
    """Give the command lines that still need a start.

    They take turns, so that a drift falls on all alike.
    """
    return [
        launch
        for turn in range(_STARTS if len(engine.launches) > 1 else 1)
        for launch in engine.launches
        if len(own := found.of(engine.env, launch)) <= turn
        if not any(start.failure for start in own)
    ]


def _job(
    evidence: AdviceResults, env: str, vendor: str, model: CutModel, launch: CommandLine
) -> EngineJob:
    loading = evidence.engines[env].quantization(evidence.question.side_file_method)
    return EngineJob(
        vendor=vendor,
        config=model.config,
        side_files=model.side_files,
        arguments=launch.settings.arguments,
        loading=loading,
        variables=launch.settings.variables,
        steps=wanted_steps(evidence, env, launch),
        runs_flashinfer=runs_flashinfer(evidence, env, launch),
    )


def _starts(
    env: str, jobs: list[EngineJob], site: WorkerSite, timeout_s: float
) -> Iterator[tuple[Start, str]]:
    starts = [
        Start(env=env, settings=ServerSettings(j.variables, j.arguments), steps=[]) for j in jobs
    ]
    every = list(map(plain, jobs))
    try:
        answers = run_tasks_in_turn(site, _FUNCTION, every, timeout_s)
        for answer, start in zip(answers, starts, strict=True):
            if isinstance(answer, Answer):
                yield replace(start, steps=_STEPS.validate_python(answer.records)), answer.log
            else:
                yield replace(start, failure=scrub(str(answer))), answer.log
    except SetupError as error:
        yield replace(starts[0], failure=scrub(str(error))), ""
