"""The index of several runs. Each is ranked alone, and has a page of its own."""

from collections import Counter

from narrowbench.harness.records.results import FAILURES, Run
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.output.document import DocumentPart, Links, file_names, with_content
from narrowbench.reports.tables import versions_and_gpus
from narrowbench.reports.tables.findings import versus
from narrowbench.reports.tables.recommendations import pick_cells
from narrowbench.reports.tables.table import Table, without_empty_columns

_FOLDER = "runs"


def run_pages(report: Report) -> dict[str, Report]:
    """Give each run's own report by its page: sorted by GPU, and then the newest first.

    A page keeps its name when other runs are added.
    """
    newest_first = [*report.results.runs.values()][::-1]
    runs = sorted(newest_first, key=_device)
    names = file_names(f"{_device(run)} {run.run}" for run in runs)
    return {
        f"{_FOLDER}/{names[f'{_device(run)} {run.run}']}": report.of_run(run.run) for run in runs
    }


def index_parts(report: Report, pages: dict[str, Report]) -> list[DocumentPart]:
    links = {_name(own): page for page, own in pages.items()}
    headers = ["Run", "Environments", "Suites", "ok", "Failed"]
    runs = Table("Runs", headers, list(map(_run_row, pages.values())), (3, 4), links=links)
    parts = [
        DocumentPart("Runs", [runs, Links("Side by side:", {"report": "all runs in one report"})]),
        DocumentPart("What to use", [*_picks(list(pages.values()), links)]),
        DocumentPart("Across versions", [versions_and_gpus.versions(report.sections)]),
        DocumentPart("Across GPUs", [versions_and_gpus.gpus(report.frame)]),
    ]
    return with_content(parts)


def _device(run: Run) -> str:
    return run.gpu or "CPU"


def _name(report: Report) -> str:
    (run,) = report.results.runs.values()
    asked = f", {run.question.model}" if run.question else ""
    return f"{_device(run)}{asked}, {run.started[:10]} ({run.run})"


def _run_row(report: Report) -> list[str]:
    (run,) = report.results.runs.values()
    counts = Counter(report.frame["status"])
    return [
        _name(report),
        ", ".join(env.name for env in run.environments),
        ", ".join(dict.fromkeys(section.first["suite"] for section in report.sections)),
        str(counts["ok"]),
        str(sum(counts[status] for status in FAILURES)),
    ]


def _picks(reports: list[Report], links: dict[str, str]) -> list[Table]:
    """Make a table of each run's picks, for each operation and variant."""
    rows: dict[str, list[list[str]]] = {}
    for report in reports:
        for own in report.findings:
            first = own.section.first
            rows.setdefault(f"{first['op']}: {first['variant']}", []).extend(
                [_name(report) * (not index), *pick_cells(pick, own.section)[:3]]
                for index, pick in enumerate(own.picks)
            )
    headers = ["Run", "Cases", "Use", versus([own for item in reports for own in item.findings])]
    return [
        without_empty_columns(Table(title, headers, own, [3], links=links))
        for title, own in sorted(rows.items())
    ]
