"""`narrowbench run`: plan, measure, then report."""

from pathlib import Path

from harness.records.results import FAILURES, Measurement, Method
from matrix import models, terminal
from matrix.config import load_suites
from matrix.errors import UsageError
from matrix.execute import INTERRUPTED, Outcome
from matrix.locks import read_lock
from matrix.order import Order
from matrix.plan import make_plan
from matrix.reporting import open_report
from matrix.rounds import in_rounds
from matrix.selection import Selection
from matrix.user_kernels import find_kernels, hosting, read_kernel_files, with_kernels
from matrix.user_matrix import open_matrix
from reports import summary
from reports.render import write_reports
from reports.report import Report


def make_order(
    names: list[str], selection: Selection, method: Method, rounds: int, *, lift_gates: bool
) -> Order:
    pins, files = open_matrix(selection.matrix), read_kernel_files(selection.kernels)
    kernels = find_kernels(files)
    matrix, envs = (
        with_kernels(pins, kernels),
        hosting(pins.select(names, own_builds=True), kernels),
    )
    planned = make_plan(matrix, load_suites(), envs, selection)
    envs = [env for env in envs if any(cell.env == env.name for cell in planned.cells)]
    impls = {cell.impl for cell in planned.cells}
    if kernels and not any(kernel.impl in impls for kernel in kernels):
        left_out = ", ".join(f"{kernel.impl} ({kernel.op})" for kernel in kernels)
        raise UsageError(f"these options leave no case for {left_out}")
    return Order(
        matrix=matrix,
        envs=envs,
        locks={env.name: read_lock(env) for env in envs},
        resolve=pins.full_name,
        plan=in_rounds(planned.cells, rounds),
        device=selection.device,
        method=method,
        lift_gates=lift_gates,
        tensors=planned.tensors,
        models=models.planned(selection.models, selection.tp_sizes or [1]),
        user_files=pins.user_files | files,
    )


def conclude(outcome: Outcome, baselines: list[str]) -> int:
    """Write and show the report. Give the exit status."""
    report = write_report(outcome.folder, baselines)
    results, frame = report.results, report.frame
    terminal.show_tables(summary.summary_tables(report))
    for line in (*summary.warnings(results, frame), summary.tally(frame)):
        terminal.say(line)
    terminal.say(f"Report: {outcome.folder / 'report.md'}")
    return INTERRUPTED if outcome.interrupted else exit_status(results.measurements)


def write_report(folder: Path, baselines: list[str]) -> Report:
    report = open_report([folder], baselines)
    write_reports(report, ["md", "html", "csv", "json"], folder)
    return report


def exit_status(rows: list[Measurement]) -> int:
    if any(row.status in FAILURES for row in rows):
        return 1
    asked_for = [row for row in rows if row.role == "contender"] or rows
    if not any(row.status == "ok" for row in asked_for):
        terminal.say("Nothing could be measured: no implementation supports these cases here.")
        return 1
    return 0
