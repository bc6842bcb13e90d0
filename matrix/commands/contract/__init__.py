"""`narrowbench contract`."""

from narrowbench.matrix.base import source, terminal
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.workspace import workspace
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix
from narrowbench.matrix.commands.contract.flags import check_flags
from narrowbench.matrix.execution.contract_check import (
    Findings,
    capabilities_of,
    check_adapters,
    contract_cells,
    record_evidence,
    summary_of,
    verdict_of,
)
from narrowbench.matrix.execution.tasks import task_runners
from narrowbench.reports.tables.table import Table

# Data-centre and desktop Ampere, Ada, Hopper, and data-centre and desktop Blackwell.
CAPABILITIES = ("8.0", "8.6", "8.9", "9.0", "10.0", "12.0")


def check_contracts(
    matrix: Matrix, names: list[str], runner_kind: str, pythons: list[str], verbose: bool
) -> int:
    """Run the contract check in each environment, and show its table. Give the exit status."""
    envs = matrix.select(names) if names else matrix.environments()
    runners, status = task_runners(matrix, envs, runner_kind, pythons), 0
    with workspace() as stage:
        source.stage_harness(stage)
        for env in envs:
            runner = runners[env.name]
            try:
                cells = contract_cells(matrix, env)
                findings = check_adapters(
                    matrix, cells, runner, stage, CAPABILITIES, verbose=verbose
                )
                findings |= check_flags(env, runner, stage, verbose=verbose)
            except SetupError as error:
                terminal.say(f"{env.name} could not be checked: {error}")
                status = 1
                continue
            terminal.show_tables([_table(env, findings)])
            status |= any(verdict_of(found) == "error" for found in findings.values())
            # Someone's own interpreter shows nothing about the lock.
            if runner.kind != "existing":
                record_evidence(env, findings)
    return status


def _table(env: Environment, findings: Findings) -> Table:
    rows = [
        [impl, op, verdict_of(found), ", ".join(capabilities_of(found)), summary_of(found)]
        for (op, impl), found in findings.items()
    ]
    return Table(env.name, ["Implementation", "Operation", "Status", "As if on", "Reached"], rows)
