"""`narrowbench run`: plan, measure, then report."""

import shlex
from pathlib import Path

from narrowbench.harness.records.reasons import NOT_REACHED
from narrowbench.harness.records.results import FAILURES, Measurement
from narrowbench.matrix.base import terminal
from narrowbench.matrix.commands.estimate.page import page_parts
from narrowbench.matrix.commands.report import open_report
from narrowbench.matrix.execution.execute import INTERRUPTED, RunOutcome
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.compare.upgrades import histories
from narrowbench.reports.output.formats import ReportFormat
from narrowbench.reports.output.render import write_reports
from narrowbench.reports.output.summary import summary_parts
from narrowbench.reports.tables import summary, upgrades
from narrowbench.reports.tables.provenance import lock_warnings
from narrowbench.reports.tables.table import Table, printable


def conclude(outcome: RunOutcome, baselines: list[str], users_impl: str | None = None) -> int:
    """Write and show the report. Give the exit status."""
    report = write_report(outcome.folder, baselines)
    results, frame = report.results, report.frame
    show_summary(report)
    for line in (*lock_warnings(results), *summary.alarms(results, frame), summary.tally(frame)):
        terminal.say(line)
    for step in (step for history in histories(report) for step in history.steps):
        terminal.say(printable(upgrades.verdict(step)))
    reached = (row for row in results.measurements if row.cause != NOT_REACHED)
    if any(row.status in ("error", "timeout") for row in reached):
        terminal.say(f"The workers' output, with any traceback: {outcome.folder / 'logs'}")
    if users_impl:
        words = ["report", outcome.folder, "--impl", f"{users_impl.partition('/')[0]}/*"]
        terminal.say(f"For a pull request: narrowbench {shlex.join(map(str, words))}")
    terminal.say(f"To paste: {outcome.folder / ReportFormat.SUMMARY.file}")
    terminal.say(f"Report: {outcome.folder / ReportFormat.MARKDOWN.file}")
    return INTERRUPTED if outcome.interrupted else exit_status(results.measurements)


def show_summary(report: Report) -> None:
    for block in (block for part in summary_parts(report) for block in part.blocks):
        if isinstance(block, Table):
            terminal.show_tables([block])
        elif isinstance(block, str | list):
            terminal.show_text(block)


def write_report(folder: Path, baselines: list[str]) -> Report:
    report = open_report([folder], baselines)
    formats = ["md", "summary", "html", "csv", "json"]
    write_reports(report, formats, folder, html_parts=page_parts(report))
    return report


def exit_status(rows: list[Measurement]) -> int:
    """Give 1 for a failure that is news, or for a run with no time at all, else 0."""
    # A server that does not start leaves the lone layers' advice, and fails only --verify.
    failures = (row for row in rows if row.status in FAILURES and not row.is_server)
    if any(not (row.caveats or (row.cause and row.cause.is_known_fault)) for row in failures):
        return 1
    asked_for = [row for row in rows if row.role == "contender"] or rows
    if not any(row.status == "ok" for row in asked_for):
        terminal.say("Nothing could be measured: no implementation supports these cases here.")
        return 1
    return 0
