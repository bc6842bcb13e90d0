"""python -m benchmarks.flag_sweep OUT PYTHON, where PYTHON has vLLM. Not yet run on a GPU.

It times `advise` for Qwen3-30B-A3B-FP8 at 32 users, and then eight launches under
`vllm bench serve`. Each side starts from cold JIT caches. The advised line is measured by that
client too, outside the sweep's time. A stage or launch that OUT already has is not repeated.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import narrowbench, own_caches, publish, stage_with
from narrowbench.harness.records.jsonl import plain
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.catalog.environments.locks import read_lock
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.commands.advise.files import advice_of, open_evidence
from narrowbench.matrix.execution.gpus import choose_gpu
from narrowbench.matrix.execution.installing import install
from narrowbench.matrix.execution.tasks import Answer, WorkerFailedError, run_task
from narrowbench.matrix.planning.server_rounds import server_job
from narrowbench.matrix.runners.local import ExistingRunner
from narrowbench.reports.analysis.advice.backend_results import AdviceResults
from narrowbench.reports.analysis.advice.engines import Choices, EngineSpec
from narrowbench.reports.analysis.advice.server_results import (
    SEARCH_ROUND,
    launch_name,
    server_cells,
)

MODEL, VENDOR, USERS = "Qwen3-30B-A3B-FP8", "vllm", 32
_NAME, _CLIENT = "flag-sweep", Path(__file__).with_name("vendor_client.py")


def grid(engine: EngineSpec) -> list[Choices]:
    """Give each combination of three changes. `advise` never tries the smaller step limit."""
    assert engine.graph_flag and engine.step_flag  # noqa: PT018
    changes = [
        {engine.graph_flag: "4096"} | engine.with_graphs,
        {"--moe-backend": "deep_gemm"},
        {engine.step_flag: "4096"},
    ]
    combinations = itertools.product(*([{}, change] for change in changes))
    return [{flag: value for own in parts for flag, value in own.items()} for parts in combinations]


def main(out: Path, python: Path) -> None:
    stored = out / f"{_NAME}.json"
    figures: dict[str, Any] = json.loads(stored.read_bytes()) if stored.exists() else {}
    if "advise_s" not in figures:
        options = "--users", USERS, "--python", python, "--out", out / "advice"
        with own_caches(out / "advise-cache"):
            figures["advise_s"] = round(narrowbench("advise", MODEL, VENDOR, *options), 1)
        publish(out, _NAME, figures)
    evidence = open_evidence(out / "advice")
    assert evidence is not None
    (advice,) = advice_of(evidence, out / "advice").engines
    advised = next(launch.choices for launch in advice.launches if launch.command == advice.command)
    swept, launches = grid(evidence.engines[advice.env]), figures.setdefault("launches", {})
    figures |= {"model": MODEL, "users": USERS, "gpu": evidence.run.gpu, "env": advice.env}
    (env,), runner, gpu = load_matrix().select([advice.env]), ExistingRunner(python), choose_gpu()
    with own_caches(out / "sweep-cache"), stage_with(_CLIENT) as stage:
        ready = install(env, read_lock(env), runner, stage, gpu, terminal.say)
        task = partial(run_task, runner, stage, "vendor_client:served", gpu=gpu, installation=ready)
        for choices in (*swept, advised):
            if (name := launch_name(VENDOR, choices)) not in launches:
                launches[name] = _measure(task, _arguments(evidence, env.name, name, out / "model"))
                publish(out, _NAME, figures)
    publish(out, _NAME, figures | verdict(figures, swept, advised))


def verdict(figures: dict[str, Any], swept: list[Choices], advised: Choices) -> dict[str, Any]:
    """Set the advised line against the sweep's best. A launch that failed costs only its time."""
    names, ours = [launch_name(VENDOR, choices) for choices in swept], launch_name(VENDOR, advised)
    rates = {name: own.get("tokens_per_second", 0) for name, own in figures["launches"].items()}
    best = max(names, key=rates.__getitem__)
    sweep_s = sum(figures["launches"][name]["s"] for name in names)
    return {
        "advised": ours,
        "sweeps_best": best,
        "advised_behind": round(1 - rates[ours] / rates[best], 4) if rates[best] else None,
        "sweep_s": round(sweep_s, 1),
        "speedup": round(sweep_s / figures["advise_s"], 1),
    }


def _arguments(evidence: AdviceResults, env: str, name: str, model: Path) -> dict[str, Any]:
    traffic = evidence.question.traffic
    assert traffic is not None
    (cell,) = server_cells(traffic, [], env, name, SEARCH_ROUND)
    job = server_job(evidence.run, cell)
    return {"job": plain(job), "model": str(model.absolute()), "traffic": plain(traffic)}


def _measure(task: Callable[[dict[str, Any]], Answer], arguments: dict[str, Any]) -> dict[str, Any]:
    start = time.perf_counter()
    try:
        (found,) = task(arguments).records
    except WorkerFailedError as error:
        found = {"failure": scrub(str(error))}
    return {**found, "s": round(time.perf_counter() - start, 1)}


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
