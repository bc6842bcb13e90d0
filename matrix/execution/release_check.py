"""Before a release that is not built in is measured, check that the adapters fit it."""

import contextlib
import hashlib
import json
from dataclasses import replace
from pathlib import Path

from narrowbench.harness.records.job import adapter_key
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.workspace import holding
from narrowbench.matrix.catalog.environments.evidence import read_evidence, write_evidence
from narrowbench.matrix.catalog.environments.vendors import Environment
from narrowbench.matrix.execution import contract_check
from narrowbench.matrix.execution.progress import RunProgress
from narrowbench.matrix.planning.run_spec import RunSpec
from narrowbench.matrix.runners import HostGpu, Runner
from narrowbench.reports.results.writing import write_whole
from narrowbench.reports.tables.table import printable

_HOPPER = "9.0"
# By adapter key: its status, and what it reached or why it failed.
_Verdicts = dict[str, list[str]]


def require_adapters_fit(
    spec: RunSpec,
    runners: dict[str, Runner],
    gpu: HostGpu | None,
    stage: Path,
    harness_digest: str,
    *,
    verbose: bool,
) -> None:
    """Run the contract check for each release that is not built in.

    If only some adapters fail, the run goes on, and their cells show the error.
    """
    capability = gpu.capability if gpu else _HOPPER
    for env in spec.envs:
        runner = runners[env.name]
        # Someone's own interpreter shows nothing about the lock.
        if env.modelled_on is None or runner.kind == "existing":
            continue
        key = f"{harness_digest} {spec.locks[env.name].digest} {runner.kind} {capability}"
        file = env.folder / f"contract-{hashlib.sha256(key.encode()).hexdigest()[:12]}.json"
        # The jobs of a Slurm array wait for the first, and then read its answer.
        with holding(env.folder / "contract.lock"):
            known, planned = _read(file), _planned(spec, env)
            if unknown := planned - known.keys():
                known |= _check(spec, env, unknown, runner, stage, capability, verbose)
                write_whole(file, json.dumps(known).encode())
        _judge(env, {name: known[name] for name in sorted(planned & known.keys())}, file)


def _planned(spec: RunSpec, env: Environment) -> set[str]:
    cells = (cell for cell in spec.plan if cell.env == env.name and cell.role == "contender")
    return {adapter_key(cell.op, cell.impl) for cell in cells if not spec.matrix.is_users(cell)}


def _read(file: Path) -> _Verdicts:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return dict(json.loads(file.read_bytes()))
    return {}


def _check(
    spec: RunSpec,
    env: Environment,
    keys: set[str],
    runner: Runner,
    stage: Path,
    capability: str,
    verbose: bool,
) -> _Verdicts:
    every = contract_check.contract_cells(spec.matrix, env)
    cells = [cell for cell in every if adapter_key(cell.op, cell.impl) in keys]
    if not cells:
        return {}
    first = "" if runner.is_built() else ", after installing it"
    terminal.say(f"Checking that the adapters fit {env.name}{first}.")
    try:
        progress = RunProgress(len(spec.plan), verbose=verbose)
        with progress:
            runner.install(stage, progress.echo)
        found = contract_check.check_adapters(
            spec.matrix, cells, runner, stage, [capability], verbose=verbose
        )
    except SetupError as error:
        raise SetupError(f"{env.name} could not be checked: {error}") from error
    verdicts = {
        adapter_key(*names): [
            contract_check.verdict_of(clauses),
            contract_check.summary_of(clauses),
        ]
        for names, clauses in found.items()
        if adapter_key(*names) in keys
    }
    evidence = read_evidence(env)
    passed = {key: [capability] for key, (status, _) in verdicts.items() if status == "ok"}
    write_evidence(env, replace(evidence, contract_checked=passed | evidence.contract_checked))
    return verdicts


def _judge(env: Environment, verdicts: _Verdicts, file: Path) -> None:
    failed = {key: why for key, (status, why) in verdicts.items() if status == "error"}
    listed = "".join(f"\n  {key}: {printable(why)}" for key, why in failed.items())
    if failed and not any(status == "ok" for status, _ in verdicts.values()):
        raise SetupError(
            f"the adapters do not fit {env.name}, so nothing was measured:{listed}\n"
            f"`narrowbench contract {env.name} -v` has the tracebacks. To measure it all the "
            f"same, pin it in a --matrix file. To check it again, delete {file}."
        )
    if failed:
        terminal.say(f"These adapters do not fit {env.name}, so their cells may fail:{listed}")
