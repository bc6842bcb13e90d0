"""The report formats."""

from collections.abc import Iterator
from pathlib import Path

from narrowbench.reports.analysis.report import Report
from narrowbench.reports.output import exports
from narrowbench.reports.output.formats import Format
from narrowbench.reports.output.markdown import render_markdown
from narrowbench.reports.output.outline import outline
from narrowbench.reports.plots import FOLDER, Plot
from narrowbench.reports.results.errors import ReportError

_EXPORTS = {"csv": exports.render_csv, "json": exports.render_json, "best": exports.render_best}


def render(report: Report, format: str) -> str:
    """Give a report that stands alone, so Markdown has no plots."""
    return next(rendered_files(report, [format], links_plots=False))[1]


def rendered_files(
    report: Report, formats: list[str], *, links_plots: bool = True
) -> Iterator[tuple[str, str]]:
    """Give names and texts: the reports, and then the Markdown's plots."""
    parts = outline(report) if {"md", "html"} & set(formats) else []
    for name in formats:
        if name == "md":
            yield Format(name).file, render_markdown(report.title, parts, links_plots=links_plots)
        elif name == "html":
            from narrowbench.reports.output.page import render_html

            yield Format(name).file, render_html(report, parts)
        else:
            yield Format(name).file, _EXPORTS[name](report)
    for block in (block for part in parts for block in part.blocks):
        if isinstance(block, Plot) and links_plots and "md" in formats:
            yield f"{FOLDER}/{block.file}", block.svg


def write_reports(report: Report, formats: list[str], folder: Path) -> list[Path]:
    """Give the reports' paths."""
    if folder.exists() and not folder.is_dir():
        raise ReportError(f"--out {folder} is a file, not a folder")
    # All are made before any is written, so that a failure leaves the old ones whole.
    for name, text in list(rendered_files(report, formats)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8", errors="replace", newline="")
    return [folder / Format(name).file for name in dict.fromkeys(formats)]
