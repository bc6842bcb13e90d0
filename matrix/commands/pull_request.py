"""`narrowbench report --impl`, as Markdown: a table the size of a pull request."""

import sys
from pathlib import Path

from narrowbench.matrix.base import terminal
from narrowbench.matrix.commands.repeat_commands import repeat_commands
from narrowbench.reports.analysis.head_to_head import head_to_heads
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.output.overwrite import replace_reports
from narrowbench.reports.output.pull_request import render_pull_request
from narrowbench.reports.results.load import load_results
from narrowbench.reports.results.subset import of_suites

# Not report.md, which in a results folder is the whole report.
FILE = "pull-request.md"


def write_table(
    folders: list[Path], out: Path | None, impls: list[str], suites: list[str], rivals: list[str]
) -> None:
    folders = [folder.expanduser() for folder in folders]
    whole = load_results(folders, may_abridge=True)
    results = of_suites(whole, suites)
    every = head_to_heads(Report(results, rivals), impls)
    asked = {"--impl": impls, "--suite": suites, "--baseline": rivals}
    options = [(option, value) for option, values in asked.items() for value in values]
    commands = repeat_commands(every, whole, whole.folders, [*options])
    text = render_pull_request(every, results, commands)
    for warning in results.warnings:
        terminal.warn(warning)
    if out is None:
        sys.stdout.buffer.write(text.encode(errors="replace"))
        return
    replace_reports(out := out.expanduser(), {FILE: text})
    terminal.say(f"Report: {out / FILE}")
