"""The order of a report for people: a summary, and then the pages that hold its evidence."""

from narrowbench.reports.analysis.baselines import choose_baselines
from narrowbench.reports.analysis.recommendations import Findings
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.compare.upgrades import History, histories
from narrowbench.reports.output.document import (
    Block,
    Command,
    DocumentPart,
    file_names,
    with_content,
)
from narrowbench.reports.output.formats import CONDITIONS, MODELS, VERSIONS
from narrowbench.reports.output.front_page import front_page
from narrowbench.reports.plots import Plot, leading_plot, plots_of, version_plots
from narrowbench.reports.tables import (
    findings,
    outcomes,
    recommendations,
    upgrades,
    versions_and_gpus,
)
from narrowbench.reports.tables.models import model_tables
from narrowbench.reports.tables.provenance import lock_warnings, provenance_tables
from narrowbench.reports.tables.speed import comparison_tables

_ABRIDGED = " This section is too large to show each shape; the CSV has every figure."


def outline(report: Report) -> list[DocumentPart]:
    frame, sections = report.frame, report.sections
    suites, plots = suite_pages(report), plots_of(report)
    found = list(histories(report))
    behind: list[DocumentPart] = []
    for suite, page in suites.items():
        places = [at for at, section in enumerate(sections) if section.first["suite"] == suite]
        own = [report.findings[at] for at in places]
        behind.append(DocumentPart(f"Findings for {suite}", _suite_findings(own), page))
        behind += [_section_part(report, at, plots[at], page) for at in places]
    models = report.likely_models
    behind = with_content(
        [
            *behind,
            DocumentPart("Sums over a model", [*model_tables(frame, sections, models)], MODELS),
            *_upgrade_parts(found),
            DocumentPart(
                "Each kernel",
                [versions_and_gpus.versions(sections), versions_and_gpus.gpus(frame)],
                VERSIONS,
            ),
            *_condition_parts(report),
        ]
    )
    verdicts = [upgrades.verdict(step) for history in found for step in history.steps]
    pages, shown = {part.page for part in behind}, leading_plot(sections, plots)
    return with_content(front_page(report, suites, pages, verdicts, shown)) + behind


def suite_pages(report: Report) -> dict[str, str]:
    suites = (section.first["suite"] for section in report.sections)
    return file_names(suites, taken=[MODELS, VERSIONS, CONDITIONS])


def _suite_findings(own: list[Findings]) -> list[Block]:
    return [
        findings.fastest(own),
        findings.crossings(own) + recommendations.drivers(own) + recommendations.unserved(own),
        recommendations.avoid(own),
        recommendations.headroom(own),
    ]


def _section_part(report: Report, index: int, plots: list[Plot], page: str) -> DocumentPart:
    section = report.sections[index]
    first, *rest = comparison_tables(section, choose_baselines(section, report.baselines))
    setting = section.setting + _ABRIDGED * section.is_huge
    return DocumentPart(section.title, [setting, *plots, first, *rest], page)


def _upgrade_parts(found: list[History]) -> list[DocumentPart]:
    parts = []
    for history, plots in zip(found, version_plots(found), strict=True):
        blocks: list[Block] = [[upgrades.verdict(step) for step in history.steps], *plots]
        blocks += [upgrades.PLOT_CAPTION] * len(plots)
        for step in history.steps:
            blocks += [upgrades.changes(step), upgrades.default_kernels(step)]
            if remarks := upgrades.remarks(step):
                blocks.append(" ".join([f"{upgrades.title(step)}.", *remarks]))
        run, is_repeated = history.run, sum(h.vendor == history.vendor for h in found) > 1
        where = f" ({run.gpu or 'CPU'}, run {run.run})" * is_repeated
        parts.append(DocumentPart(f"Upgrading {history.vendor}{where}", blocks, VERSIONS))
    return parts


def _condition_parts(report: Report) -> list[DocumentPart]:
    frame, results = report.frame, report.results
    not_run = outcomes.not_run(frame)
    blocks: dict[str, list[Block]] = {
        "What did not run": [not_run if not_run.rows else "Every cell for this device ran."],
        "Conditions": [outcomes.ceilings(frame), outcomes.notes(frame)],
        "Provenance": [lock_warnings(results), *provenance_tables(results, frame)],
        "Reproduce": [
            f"In {'each' if len(results.runs) > 1 else 'the'} results folder, this rebuilds "
            "the locked environments, runs the same cases and judges the outcome:",
            Command("narrowbench reproduce ."),
        ],
    }
    return [DocumentPart(title, own, CONDITIONS) for title, own in blocks.items()]
