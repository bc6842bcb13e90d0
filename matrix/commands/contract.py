"""`narrowbench contract`."""

import textwrap
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.job import Clause, adapter_key
from narrowbench.harness.records.jsonl import plain
from narrowbench.matrix.base import source, terminal
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.base.workspace import workspace
from narrowbench.matrix.catalog.evidence import read_evidence, write_evidence
from narrowbench.matrix.catalog.shape_text import fits, parse_shape
from narrowbench.matrix.catalog.suites import load_suites
from narrowbench.matrix.catalog.vendors import Environment, Matrix
from narrowbench.matrix.execution.tasks import run_task, task_runners
from narrowbench.matrix.planning.plan import make_plan
from narrowbench.matrix.planning.selection import Selection
from narrowbench.matrix.runners import Runner
from narrowbench.reports.tables.table import Table

# Hopper, and data-centre and desktop Blackwell.
CAPABILITIES = ("9.0", "10.0", "12.0")
# No two sides are equal, and the first of each kind needs padding.
_SHAPES = ["6x384x256", "128x384x512", "144x160", "256x384"]

Findings = dict[tuple[str, str], dict[str, list[Clause]]]


def check_contracts(
    matrix: Matrix, names: list[str], runner_kind: str, pythons: list[str], verbose: bool
) -> int:
    """Give the exit status."""
    envs = matrix.select(names) if names else matrix.environments()
    runners, status = task_runners(matrix, envs, runner_kind, pythons), 0
    with workspace() as stage:
        source.stage_harness(stage)
        for env in envs:
            runner = runners[env.name]
            try:
                findings = _rehearse(matrix, env, runner, stage, verbose)
            except SetupError as error:
                terminal.say(f"{env.name} could not be checked: {error}")
                status = 1
                continue
            terminal.show_tables([_table(env, findings)])
            status |= any(_verdict(found) == "error" for found in findings.values())
            # Someone's own interpreter shows nothing about the lock.
            if runner.kind != "existing":
                _record(env, findings)
    return status


def _cells(matrix: Matrix, env: Environment) -> list[Cell]:
    """Every value of every field, except the choice of inputs."""
    suites, cells = load_suites(), []
    for name in matrix.runnable(suites, [env]):
        suite = suites[name]
        selection = Selection(
            suites=[name],
            shapes=[s for s in map(parse_shape, _SHAPES) if fits(s, suite.operation)]
            or suite.cpu_shapes,
            settings=[
                f"{field}={value}"
                for field, values in suite.fields.items()
                for value in values
                if field != "inputs"
            ],
        )
        cells += make_plan(matrix, suites, [env], selection).cells
    return [cell for cell in cells if cell.role == "contender"]


def _rehearse(
    matrix: Matrix, env: Environment, runner: Runner, stage: Path, verbose: bool
) -> Findings:
    cells = _cells(matrix, env)
    findings: Findings = defaultdict(lambda: defaultdict(list))
    for capability in CAPABILITIES:
        terminal.say(f"{env.name}: as if on compute capability {capability}")
        arguments = {"capability": capability, "cells": plain(cells)}
        arguments["addresses"] = matrix.adapters(cells)
        answer = run_task(runner, stage, "harness.worker.contract.rehearsal:rehearse", arguments)
        if verbose:
            terminal.say(answer.log)
        for clause in (Clause(**record) for record in answer.records):
            findings[clause.op, clause.impl][capability].append(clause)
    return findings


def _with_status(found: dict[str, list[Clause]], status: str) -> dict[str, list[str]]:
    """By capability, the details of the clauses that have this status."""
    details = {
        capability: [
            text for clause in clauses if clause.status == status for text in clause.details
        ]
        for capability, clauses in found.items()
    }
    return {capability: texts for capability, texts in details.items() if texts}


def _verdict(found: dict[str, list[Clause]]) -> str:
    return next(status for status in ("error", "ok", "unsupported") if _with_status(found, status))


def _summary(found: dict[str, list[Clause]]) -> str:
    verdict = _verdict(found)
    clauses = [clause for own in found.values() for clause in own if clause.status == verdict]
    # An unmet need is about one case or one GPU. Any other refusal is about the library.
    clauses = [clause for clause in clauses if not clause.is_unmet_need] or clauses
    return "; ".join(dict.fromkeys(_brief(text) for clause in clauses for text in clause.details))


def _capabilities(found: dict[str, list[Clause]]) -> list[str]:
    return list(_with_status(found, _verdict(found)))


def _table(env: Environment, findings: Findings) -> Table:
    rows = [
        [impl, op, _verdict(found), ", ".join(_capabilities(found)), _summary(found)]
        for (op, impl), found in findings.items()
    ]
    return Table(env.name, ["Implementation", "Operation", "Status", "As if on", "Reached"], rows)


def _brief(text: str) -> str:
    """--verbose shows it all."""
    return textwrap.shorten(scrub(text), 300)


def _record(env: Environment, findings: Findings) -> None:
    own = {adapter_key(*key): f for key, f in findings.items() if key[1] in env.implementations}
    evidence = replace(
        read_evidence(env),
        contract_checked={key: _capabilities(f) for key, f in own.items() if _verdict(f) == "ok"},
        absent={key: _summary(f) for key, f in own.items() if _verdict(f) == "unsupported"},
    )
    try:
        write_evidence(env, evidence)
    except OSError as error:
        terminal.say(f"The result for {env.name} could not be kept: {error}")
