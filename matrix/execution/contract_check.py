"""The contract check from the host: run the adapters against a pretended GPU."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from narrowbench.harness.records.cases import Shape
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.job import Clause, adapter_key
from narrowbench.harness.records.jsonl import plain
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.matrix.catalog.environments.evidence import read_evidence, write_evidence
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix
from narrowbench.matrix.catalog.inputs.shape_text import fits, parse_shape
from narrowbench.matrix.catalog.suites import Suite, load_suites
from narrowbench.matrix.execution.tasks import run_tasks
from narrowbench.matrix.planning.plan import make_plan
from narrowbench.matrix.planning.selection import Selection
from narrowbench.matrix.runners import Runner

# No two sides are equal, and the first of each kind needs padding.
_SHAPES = ["6x384x256", "128x384x512", "144x160", "256x384"]
_TASK = "harness.worker.contract.adapter_calls:check_adapters"
_WORKER_BYTES = 4 * 2**30  # An engine, its layers and a compiler.

Findings = dict[tuple[str, str], dict[str, list[Clause]]]


def contract_cells(matrix: Matrix, env: Environment) -> list[Cell]:
    """Give the cells to check: each implementation, in each case of each suite."""
    suites, cells = load_suites(), []
    for name in matrix.runnable(suites, [env]):
        for shapes, fields in _cases_of(suites[name]):
            selection = Selection(
                suites=[name],
                with_those_on_request=True,
                with_slow=True,
                shapes=shapes,
                settings=[f"{field}={x}" for field, values in fields.items() for x in values],
            )
            cells += make_plan(matrix, suites, [env], selection).cells
    return [cell for cell in cells if cell.role == "contender"]


def _cases_of(suite: Suite) -> list[tuple[list[Shape], dict[str, list[int | str]]]]:
    """Give the suite's own cases, or else every value of every field but inputs and routing."""
    if suite.contract_cases:
        return [([case.shape], case.fields) for case in suite.contract_cases]
    shapes = [shape for shape in map(parse_shape, _SHAPES) if fits(shape, suite.operation)]
    fields = {
        field: [value for value in values if value != 0]
        for field, values in suite.fields.items()
        if field not in ("inputs", "routing")
    }
    return [(shapes or suite.cpu_shapes, fields)]


def check_adapters(
    matrix: Matrix,
    cells: list[Cell],
    runner: Runner,
    stage: Path,
    capabilities: Sequence[str],
    *,
    verbose: bool,
) -> Findings:
    findings: Findings = defaultdict(lambda: defaultdict(list))
    tunable = {
        vendor: matrix.implementations["moe"][backend.impls["moe"]].adapter
        for vendor, (_, backend) in load_engines().tunable().items()
    }
    terminal.say(f"{cells[0].env}: as if on compute capability {', '.join(capabilities)}")
    common = {"cells": plain(cells), "addresses": matrix.adapters(cells), "tunable": tunable}
    calls = [common | {"capability": capability} for capability in capabilities]
    answers = run_tasks(runner, stage, _TASK, calls, _WORKER_BYTES)
    for capability, answer in zip(capabilities, answers, strict=True):
        if verbose:
            terminal.say(answer.log)
        for clause in (Clause(**record) for record in answer.records):
            findings[clause.op, clause.impl][capability].append(clause)
    return findings


def _with_status(found: dict[str, list[Clause]], status: str) -> dict[str, list[str]]:
    """Give, by capability, the details of the clauses that have this status."""
    details = {
        capability: [
            text for clause in clauses if clause.status == status for text in clause.details
        ]
        for capability, clauses in found.items()
    }
    return {capability: texts for capability, texts in details.items() if texts}


def verdict_of(found: dict[str, list[Clause]]) -> str:
    return next(status for status in ("error", "ok", "unsupported") if _with_status(found, status))


def summary_of(found: dict[str, list[Clause]]) -> str:
    verdict = verdict_of(found)
    clauses = [clause for own in found.values() for clause in own if clause.status == verdict]
    # An unmet need is about one case or one GPU. Any other refusal is about the library.
    clauses = [clause for clause in clauses if not clause.is_unmet_need] or clauses
    return "; ".join(dict.fromkeys(_brief(text) for clause in clauses for text in clause.details))


def capabilities_of(found: dict[str, list[Clause]]) -> list[str]:
    return list(_with_status(found, verdict_of(found)))


def _brief(text: str) -> str:
    """Shorten a message, without its private text. --verbose shows it all."""
    return textwrap.shorten(scrub(text), 300)


def _by_format(found: dict[str, list[Clause]]) -> dict[str, list[str]]:
    """Give, for each format that was tried, the capabilities on which some case passed."""
    formats = {clause.format for own in found.values() for clause in own if clause.format}
    return {
        format: [
            capability
            for capability, own in found.items()
            if any((clause.format, clause.status) == (format, "ok") for clause in own)
        ]
        for format in formats
    }


def record_evidence(env: Environment, findings: Findings) -> None:
    own = {adapter_key(*key): f for key, f in findings.items() if key[1] in env.implementations}
    evidence = replace(
        read_evidence(env),
        contract_checked={
            key: capabilities_of(f) for key, f in own.items() if verdict_of(f) == "ok"
        },
        by_format={
            f"{key} {format}": capabilities
            for key, found in own.items()
            if verdict_of(found) == "ok"
            for format, capabilities in _by_format(found).items()
            if capabilities != capabilities_of(found)
        },
        absent={key: summary_of(f) for key, f in own.items() if verdict_of(f) == "unsupported"},
    )
    try:
        write_evidence(env, evidence)
    except OSError as error:
        terminal.say(f"The result for {env.name} could not be kept: {error}")
