"""`narrowbench run`: plan, measure, then report."""

from pathlib import Path

from harness.records.results import FAILURES, Measurement, Method
from matrix import models, terminal
from matrix.config import load_matrix, load_suites
from matrix.execute import INTERRUPTED, Order, execute
from matrix.plan import make_plan
from matrix.reporting import open_report
from matrix.rounds import in_rounds
from matrix.selection import Selection, Where
from reports import summary
from reports.baselines import require_baselines
from reports.render import write_reports
from reports.report import Report


def make_order(
    names: list[str], selection: Selection, method: Method, rounds: int, *, lift_gates: bool
) -> Order:
    matrix = load_matrix()
    envs = matrix.select(names, own_builds=True)
    planned = make_plan(matrix, load_suites(), envs, selection)
    return Order(
        matrix=matrix,
        envs=[env for env in envs if any(cell.env == env.name for cell in planned.cells)],
        resolve=matrix.full_name,
        plan=in_rounds(planned.cells, rounds),
        device=selection.device,
        method=method,
        lift_gates=lift_gates,
        tensors=planned.tensors,
        models=models.planned(selection.models, selection.tp_sizes or [1]),
    )


def run(order: Order, where: Where, baselines: list[str]) -> int:
    """Give the exit status."""
    require_baselines(baselines, order.plan)
    outcome = execute(order, where)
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
