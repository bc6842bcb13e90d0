"""`narrowbench profile`: one cell under Nsight Compute, or as a Chrome trace."""

import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.job import Clause
from narrowbench.matrix.base import source, terminal
from narrowbench.matrix.base.errors import NarrowbenchError, SetupError, UsageError
from narrowbench.matrix.base.workspace import workspace
from narrowbench.matrix.execution.gpus import find_gpus
from narrowbench.matrix.execution.installing import install
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.execution.tasks import run_task
from narrowbench.matrix.planning.run_spec import RunSpec
from narrowbench.matrix.runners.choice import choose_runners, parse_interpreters
from narrowbench.matrix.runners.kinds import IMAGE_RUNNERS
from narrowbench.reports.results.writing import write_whole

_SUFFIXES = {"ncu": ".ncu-rep", "chrome": ".json"}
_CELLS_NAMED = 12
# Nsight Compute would otherwise lock the GPU's clocks.
NCU_OPTIONS = ["--clock-control", "none", "--profile-from-start", "off"]


def profile(spec: RunSpec, execution: ExecutionOptions, tool: str, ncu_options: str | None) -> int:
    """Profile the plan's one cell, and give the exit status."""
    cell = _only_cell(spec.plan)
    out = execution.out or Path(f"profile{_SUFFIXES[tool]}")
    if out.exists() or out.is_symlink():
        raise UsageError(f"{out} exists; choose another name with --out")
    if ncu_options is not None and tool != "ncu":
        raise UsageError("--ncu-options contradicts --tool chrome")
    (outcome,) = capture(spec, [cell], execution, out, _ncu(ncu_options) if tool == "ncu" else None)
    name = f"{cell.impl} {cell.parts.label}"
    if outcome.status == "unsupported":
        raise NarrowbenchError(f"{name} is unsupported: {outcome.details[0]}")
    terminal.say(f"Profile of {name}: {out}")
    if outcome.details:
        raise NarrowbenchError(f"the kernel is wrong: {outcome.details[0]}")
    return 0


def capture(
    spec: RunSpec, cells: list[Cell], execution: ExecutionOptions, out: Path, ncu: list[str] | None
) -> list[Clause]:
    """Profile cells of one environment into `out`, and give their outcomes.

    `ncu` holds Nsight Compute's options, or is None for a Chrome trace.
    """
    (env,) = (env for env in spec.envs if env.name == cells[0].env)
    if ncu is not None and (spec.device == "cpu" or execution.runner in IMAGE_RUNNERS):
        cause = "a GPU" if spec.device == "cpu" else "the venv or the existing runner"
        raise UsageError(f"Nsight Compute needs {cause}; --tool chrome does not")
    interpreters = parse_interpreters(execution.pythons, execution.runner, spec.resolve, [env])
    if len(gpus := find_gpus(spec.device, execution.gpu)) > 1:
        raise UsageError("profile takes one GPU")
    gpu = gpus[0] if gpus else None
    kind = "venv" if ncu is not None and execution.runner == "auto" else execution.runner
    runners = choose_runners(
        kind, {env.name: spec.locks[env.name]}, interpreters, gpu, terminal.say
    )
    name = f"profile{_SUFFIXES['chrome' if ncu is None else 'ncu']}"
    arguments = {
        "device": spec.device,
        "cells": [asdict(cell) for cell in cells],
        "addresses": spec.matrix.adapters(cells),
        "trace": name if ncu is None else None,
    }
    prefix = [] if ncu is None else [find_ncu(), *NCU_OPTIONS, *ncu, "--export"]
    with workspace() as stage:
        source.stage_harness(stage)
        spec.stage(stage, cells)
        function = "harness.worker.profiling:profile_cells"
        prefix += [str(stage.parent / name)] if prefix else []
        runner = runners[env.name]
        installation = install(env, spec.locks[env.name], runner, stage, gpu, terminal.say)
        answer = run_task(
            runner, stage, function, arguments, gpu=gpu, prefix=prefix, installation=installation
        )
        written = (stage.parent if prefix else answer.folder) / name
        outcomes = [Clause(**record) for record in answer.records]
        if written.exists():
            write_whole(out, written.read_bytes())
        elif any(outcome.status != "unsupported" for outcome in outcomes):
            said = [
                line for line in answer.log.splitlines() if line.startswith(("==ERR", "==WARN"))
            ]
            raise SetupError(f"the profiler wrote no report. {' '.join(said)}")
    return outcomes


def _only_cell(plan: list[Cell]) -> Cell:
    cells = [cell for cell in plan if cell.role == "contender"]
    cells = cells or [cell for cell in plan if cell.role == "yardstick"]
    if len(cells) > 1:
        names = [f"{cell.impl} {cell.op} {cell.parts.label}" for cell in cells]
        listed = "".join(f"\n  {name}" for name in names[:_CELLS_NAMED])
        raise UsageError(
            f"these options leave {len(cells)} cells; choose one with --suite, --impl, --shape "
            f"and --set. The first are:{listed}"
        )
    return cells[0]


def _ncu(text: str | None) -> list[str]:
    try:
        options = ["--set", "full"] if text is None else shlex.split(text)
    except ValueError as error:
        raise UsageError(f"--ncu-options: {error}") from error
    if any(option.startswith("--clock") for option in options):
        raise UsageError("--ncu-options: narrowbench never changes a GPU's clocks")
    return options


def find_ncu() -> str:
    found = shutil.which("ncu") or shutil.which("/usr/local/cuda/bin/ncu")
    if found is None:
        raise SetupError("ncu is not on the PATH: install Nsight Compute, or use --tool chrome")
    return found
