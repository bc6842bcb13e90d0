"""The HTML report: one file, which asks the network for nothing. Several runs get an index too."""

import base64
import functools
import hashlib
import json
from collections.abc import Iterator
from importlib import resources

import jinja2

from narrowbench.reports.analysis.report import Report
from narrowbench.reports.output.document import SUMMARY, DocumentPart, by_page
from narrowbench.reports.output.formats import INDEX, ReportFormat
from narrowbench.reports.output.index import index_parts, run_pages
from narrowbench.reports.output.outline import outline
from narrowbench.reports.output.page.cells import every_cell
from narrowbench.reports.output.page.charts import works
from narrowbench.reports.plots import Plot
from narrowbench.reports.tables.summary import alarms, faults

_MOST_ALARMS = 3  # Under the chart. The summary has more.


def html_files(report: Report, parts: list[DocumentPart]) -> Iterator[tuple[str, str]]:
    """Give the name and the text of each HTML file. The report is first."""
    yield ReportFormat.HTML.file, _report(report, parts)
    if len(report.results.runs) > 1:
        runs = run_pages(report)
        for page, own in runs.items():
            yield f"{page}.html", _report(own, outline(own), index=f"../{INDEX}")
        summary = index_parts(report, runs)
        yield INDEX, _template().render(title=report.title, summary=summary, link_form="%s.html")


def _report(report: Report, parts: list[DocumentPart], index: str = "") -> str:
    pages = by_page(parts)
    summary = pages.pop(SUMMARY)
    blocks = (block for own in pages.values() for part in own for block in part.blocks)
    general = alarms(report.results, report.frame)
    by_suite = {suite: faults(own) for suite, own in report.frame.groupby("suite", sort=False)}
    data = every_cell(report) | {"works": works(report)}
    return _template().render(
        title=report.title,
        index=index,
        alarms={"": general} | by_suite,
        most_alarms=_MOST_ALARMS,
        summary=summary,
        pages=pages,
        plots=[item for item in blocks if isinstance(item, Plot) and item.section is not None],
        link_form="#page-%s",
        # With no "<" in it, the data cannot end its element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


@functools.cache
def _template() -> jinja2.Template:
    def read(name: str) -> str:
        return resources.files(__name__).joinpath(name).read_text("utf-8")

    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters |= {"base64": _base64, "kind": lambda block: type(block).__name__}
    script = read("cells.js") + read("chart.js")
    digest = _base64(hashlib.sha256(script.encode()).digest())
    fixed = {"style": read("page.css"), "script": script, "script_digest": digest}
    return templates.from_string(read("page.html"), fixed)


def _base64(content: str | bytes) -> str:
    return base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
