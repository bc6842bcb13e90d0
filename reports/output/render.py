"""The report formats."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from narrowbench.reports.analysis.report import Report
from narrowbench.reports.output import exports
from narrowbench.reports.output.document import DocumentPart
from narrowbench.reports.output.formats import INDEX, ReportFormat
from narrowbench.reports.output.markdown import markdown_files, render_markdown
from narrowbench.reports.output.outline import outline
from narrowbench.reports.output.overwrite import replace_reports
from narrowbench.reports.output.summary import summary_parts
from narrowbench.reports.plots import FOLDER, Plot

_EXPORTS: dict[str, Callable[[Report], str]] = {
    "summary": lambda report: render_markdown(report.title, summary_parts(report)),
    "csv": exports.render_csv,
    "json": exports.render_json,
    "best": exports.render_best,
}


def render(report: Report, format: str, html_parts: Sequence[DocumentPart] = ()) -> str:
    """Give a report that stands alone, so Markdown has all its pages and no plots."""
    if format == "md":
        return render_markdown(report.title, outline(report))
    return next(rendered_files(report, [format], html_parts))[1]


def rendered_files(
    report: Report, formats: list[str], html_parts: Sequence[DocumentPart] = ()
) -> Iterator[tuple[str, str]]:
    """Give names and texts: the reports with their pages, and then the Markdown's plots.

    `html_parts` are added to the HTML page alone.
    """
    parts = outline(report) if {"md", "html"} & set(formats) else []
    for name in formats:
        if name == "md":
            yield from markdown_files(report.title, parts).items()
        elif name == "html":
            from narrowbench.reports.output.page import html_files

            yield from html_files(report, [*parts, *html_parts])
        else:
            yield ReportFormat(name).file, _EXPORTS[name](report)
    if "md" in formats:
        plots = (block for part in parts for block in part.blocks if isinstance(block, Plot))
        yield from ((f"{FOLDER}/{plot.file}", plot.svg) for plot in dict.fromkeys(plots))


def write_reports(
    report: Report,
    formats: list[str],
    folder: Path,
    others: dict[str, str] | None = None,
    html_parts: Sequence[DocumentPart] = (),
) -> list[Path]:
    """Write the reports, and `others` with them or not at all. Give the reports' paths."""
    files = dict(rendered_files(report, formats, html_parts))
    replace_reports(folder, files | (others or {}))
    names = [*(ReportFormat(name).file for name in dict.fromkeys(formats)), INDEX]
    return [folder / name for name in names if name in files]
