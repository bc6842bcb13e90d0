"""Time `advise` at 32 users, and then eight launches under `vllm bench serve`.

    python -m benchmarks.flag_sweep OUT PYTHON MODEL linear-backend=marlin

PYTHON has vLLM, and the last word is the backend that the sweep tries. Each side starts from cold
JIT caches. The advised line is measured by that client too, outside the sweep's time. What OUT
already has is not repeated; continue only on the same machine, since rates depend on its CPU.
Not yet run on a GPU.
"""

import argparse
import itertools
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import narrowbench, own_caches, publish, stage_with
from narrowbench.harness.records.jsonl import plain
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.catalog.environments.engines import load_engines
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

VENDOR, USERS, ROUNDS = "vllm", 32, 2
_NAME, _CLIENT = "flag-sweep", Path(__file__).with_name("vendor_client.py")


def grid(engine: EngineSpec, backend: Choices) -> list[Choices]:
    """Give each combination of three changes. `advise` never tries the smaller step limit."""
    assert engine.graph_flag and engine.step_flag  # noqa: PT018
    changes = [
        {engine.graph_flag: "4096"} | engine.with_graphs,
        backend,
        {engine.step_flag: "4096"},
    ]
    combinations = itertools.product(*([{}, change] for change in changes))
    return [{flag: value for own in parts for flag, value in own.items()} for parts in combinations]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("python", type=Path)
    parser.add_argument("model")
    parser.add_argument("backend", help="as linear-backend=marlin")
    given, engine = parser.parse_args(), load_engines().engines[VENDOR]
    backends = {
        f"{flag.name.removeprefix('--')}={backend.value}": {flag.name: backend.value}
        for flag in engine.flags
        for backend in flag.backends
    }
    if given.backend not in backends:
        parser.error(f"{given.backend!r} is none of {', '.join(backends)}")
    asked = {"model": given.model, "backend": given.backend, "users": USERS, "rounds": ROUNDS}
    stored = given.out / f"{_NAME}.json"
    figures = json.loads(stored.read_bytes()) if stored.exists() else asked
    if differs := [key for key in asked if figures[key] != asked[key]]:
        parser.error(f"{given.out} holds a sweep with another {' and '.join(differs)}")
    _complete(figures, grid(engine, backends[given.backend]), given.out, given.python)


def _complete(figures: dict[str, Any], swept: list[Choices], out: Path, python: Path) -> None:
    """Measure what the figures lack, and store them after each part."""
    if "advise_s" not in figures:
        options = "--users", USERS, "--rounds", ROUNDS, "--python", python, "--out", out / "advice"
        with own_caches(out / "advise-cache"):
            seconds = narrowbench("advise", figures["model"], VENDOR, *options)
        figures["advise_s"] = round(seconds, 1)
        publish(out, _NAME, figures)
    evidence = open_evidence(out / "advice")
    assert evidence is not None
    (advice,) = advice_of(evidence, out / "advice").engines
    advised = next(launch.choices for launch in advice.launches if launch.command == advice.command)
    launches = figures.setdefault("launches", {})
    figures |= {"gpu": evidence.run.gpu, "env": advice.env}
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
    if not rates[best := max(names, key=rates.__getitem__)]:
        raise SystemExit("No launch of the sweep served, so it has no best and no time to beat.")
    sweep_s = sum(figures["launches"][name]["s"] for name in names)
    return {
        "advised": ours,
        "sweeps_best": best,
        "advised_behind": round(1 - rates[ours] / rates[best], 4),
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
    main()
