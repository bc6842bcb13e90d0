"""The first page: the summary, and then the findings. Each list has a limit."""

from dataclasses import replace

from narrowbench.reports.analysis.report import Report
from narrowbench.reports.output.document import DocumentPart, Links
from narrowbench.reports.output.formats import CONDITIONS, MODELS, VERSIONS
from narrowbench.reports.output.summary import summary_parts
from narrowbench.reports.plots import Plot
from narrowbench.reports.tables import outcomes, provenance, recommendations
from narrowbench.reports.tables.table import Table

_MOST_PICKS, _MOST_GAPS, _MOST_ROWS, _MOST_SENTENCES = 60, 12, 8, 5


def front_page(
    report: Report,
    suites: dict[str, str],
    pages: set[str],
    upgrades: list[str],
    plots: list[Plot],
) -> list[DocumentPart]:
    """Give the parts of the first page.

    `suites` names each suite's page, and `pages` holds every page that exists.
    """
    findings, results, frame = report.findings, report.results, report.frame
    links = {section.name: suites[section.first["suite"]] for section in report.sections}

    def head(table: Table, most: int) -> Table:
        more = len(table.rows) - most
        caption = f"{table.caption} {_more(more)}".strip() if more > 0 else table.caption
        return replace(table, rows=table.rows[:most], caption=caption, links=links)

    def link(page: str, lead: str, text: str) -> Links:
        return Links(lead, {page: text} if page in pages else {})

    state = "Some packages differed from the locks." if provenance.lock_warnings(results) else ""
    return [
        *summary_parts(report),
        DocumentPart(
            "What to use and what to avoid",
            [
                head(recommendations.use(findings, _MOST_PICKS), _MOST_PICKS),
                link(MODELS, "By model and number of tokens:", "the sums over a model's layers"),
                *recommendations.unserved(findings),
                head(recommendations.avoid(findings), _MOST_GAPS),
                Links("Every shape, with plots:", {page: name for name, page in suites.items()}),
                *plots,
            ],
        ),
        DocumentPart(
            "Where one shape drives a mean",
            [_first(recommendations.drivers(findings), _MOST_SENTENCES)],
        ),
        DocumentPart(
            "What the libraries could gain", [head(recommendations.headroom(findings), _MOST_ROWS)]
        ),
        DocumentPart(
            "Versions and GPUs",
            [
                _first(upgrades, _MOST_SENTENCES),
                link(VERSIONS, "Kernel by kernel:", "across versions and GPUs"),
            ],
        ),
        DocumentPart(
            "About these results",
            [
                state,
                head(outcomes.unsupported(frame), _MOST_ROWS),
                head(provenance.environments(results), _MOST_ROWS),
                link(CONDITIONS, "In full:", "what did not run, the conditions and the provenance"),
            ],
        ),
    ]


def _first(lines: list[str], most: int) -> list[str]:
    return lines[:most] + [_more(len(lines) - most)] * (len(lines) > most)


def _more(count: int) -> str:
    return f"The pages that follow have {count} more."
