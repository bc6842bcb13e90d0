"""The contract check of `advise`: every flag and variable that it can print."""

from pathlib import Path
from typing import Any

from narrowbench.harness.records.job import Clause
from narrowbench.harness.records.jsonl import plain
from narrowbench.harness.records.servers import ServerJob
from narrowbench.matrix.base import terminal
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.matrix.catalog.environments.vendors import Environment
from narrowbench.matrix.catalog.models import lookup
from narrowbench.matrix.catalog.models.truncation import files_of, share_of
from narrowbench.matrix.execution.contract_check import Findings
from narrowbench.matrix.execution.tasks import Answer, WorkerFailedError, run_task
from narrowbench.matrix.runners import Runner
from narrowbench.reports.analysis.advice.engines import EngineSpec

# So that a model cut to one GPU's share is built too.
_TP_SIZES = {"deepseek-ai/DeepSeek-V3": 8, "Qwen/Qwen3-32B-FP8": 2}
_HOPPER = "9.0"
_TASK = "harness.worker.contract.flags:check_flags"


def command_lines(engine: EngineSpec) -> dict[str, list[str]]:
    """Give the arguments after the program's name, by the part that each line tests.

    Any folder is a model here.
    """
    parts = [engine.sharing(tp_size=2, ep_size=2), ["--revision", "main", "--trust-remote-code"]]
    parts += map(list, engine.fixed_choices)
    numbers = {engine.pp_flag: "2", engine.graph_flag: "4096", engine.step_flag: "16384"}
    parts += [[flag, number] for flag, number in numbers.items() if flag]
    return {" ".join(part): [*engine.serve[1:], ".", *part] for part in parts}


def check_flags(env: Environment, runner: Runner, stage: Path, *, verbose: bool) -> Findings:
    if not (engine := load_engines().engine_of(env)):
        return {}
    terminal.say(f"{env.name}: the flags that `advise` can print")
    backends = (backend for flag in engine.flags for backend in flag.backends)
    arguments = {
        "vendor": env.vendor,
        "lines": command_lines(engine),
        "variables": sorted({name for backend in backends for name in backend.variables}),
        "jobs": plain(_built_in_servers(env.vendor)),
        "checkpoints": {
            name: _example(env.vendor, engine, name) for name in load_engines().features
        },
    }
    try:
        answer = run_task(runner, stage, _TASK, arguments)
    except WorkerFailedError as error:
        # What the adapters showed still stands.
        failed = Clause(op="flags", impl=env.vendor, status="error", details=[str(error)])
        answer = Answer([plain(failed)], error.log, stage)
    if verbose:
        terminal.say(answer.log)
    findings: Findings = {}
    for clause in (Clause(**record) for record in answer.records):
        findings.setdefault((clause.op, clause.impl), {_HOPPER: []})[_HOPPER].append(clause)
    return findings


def _example(vendor: str, engine: EngineSpec, name: str) -> tuple[Any, bool]:
    """Give a job for a checkpoint with this feature, and whether `advise` refuses it."""
    checkpoint = load_engines().features[name].checkpoint(name)
    loading = engine.quantization(checkpoint.side_file_method)
    job = ServerJob(vendor=vendor, files=files_of(checkpoint), arguments=loading)
    return plain(job), bool(load_engines().refusal(engine, checkpoint))


def _built_in_servers(vendor: str) -> dict[str, ServerJob]:
    """Give a job for each built-in model that `advise` would start a server of."""
    checkpoints = (lookup.find_one(name).checkpoint for name in lookup.load_models().configs)
    return {
        x.name.rpartition("/")[2]: ServerJob(
            vendor=vendor, files=files_of(share_of(x, _TP_SIZES.get(x.name, 1)))
        )
        for x in checkpoints
        if not x.needs_own_code
    }
