"""The order of a report for people: the answer first, and the evidence below it."""

from dataclasses import dataclass, field, replace

from narrowbench.reports.analysis.baselines import choose_baselines
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.compare.upgrades import histories
from narrowbench.reports.plots import Plot, plots_of, version_plots
from narrowbench.reports.tables import across, findings, outcomes, summary, upgrades
from narrowbench.reports.tables.models import model_tables
from narrowbench.reports.tables.provenance import lock_warnings, provenance_tables
from narrowbench.reports.tables.speed import comparison_tables
from narrowbench.reports.tables.table import Table

_ABRIDGED = " This section is too large to show each shape; the CSV has every figure."


@dataclass(frozen=True)
class Command:
    text: str


# A string is a paragraph, and a list is bullets.
Block = str | list[str] | Table | Plot | Command


@dataclass(frozen=True)
class Part:
    title: str
    blocks: list[Block] = field(default_factory=list)
    name: str = ""  # Shorter, for a link.


def outline(report: Report) -> list[Part]:
    """The first part is the findings."""
    frame, sections, results = report.frame, report.sections, report.results
    fastest, crossovers = findings.findings(sections)
    off_lock = (
        ["Some packages differed from the locks: see the provenance."]
        if lock_warnings(results)
        else []
    )
    parts = [
        Part(
            "Findings",
            [
                summary.alarms(results, frame),
                fastest if fastest.rows else "No kernel has a time.",
                crossovers,
                " ".join(
                    [
                        summary.tally(frame),
                        *summary.cautions(frame),
                        *summary.extra_rounds(results),
                        *off_lock,
                    ]
                ),
            ],
        ),
        *_upgrade_parts(report),
        Part("Whole models", [*model_tables(frame, sections, report.models)]),
        Part("Versions and GPUs", [across.versions(sections), across.gpus(frame)]),
    ]
    for section, plots in zip(sections, plots_of(frame, sections), strict=True):
        first, *rest = comparison_tables(section, choose_baselines(section, report.baselines))
        parts.append(
            Part(
                section.title,
                [section.setting + _ABRIDGED * section.is_huge, first, *plots, *rest],
                section.name,
            )
        )
    not_run = outcomes.not_run(frame)
    parts += [
        Part("What did not run", [not_run if not_run.rows else "Every cell ran."]),
        Part("Conditions", [outcomes.ceilings(frame), outcomes.notes(frame)]),
        Part("Provenance", [lock_warnings(results), *provenance_tables(results, frame)]),
        Part(
            "Reproduce",
            [
                f"In {'each' if len(results.runs) > 1 else 'the'} results folder, this rebuilds "
                "the locked environments, runs the same cases and judges the outcome:",
                Command("narrowbench reproduce ."),
            ],
        ),
    ]
    filled = (replace(part, blocks=list(filter(_has_content, part.blocks))) for part in parts)
    return [part for part in filled if part.blocks]


def _upgrade_parts(report: Report) -> list[Part]:
    found, parts = list(histories(report)), []
    for history, plots in zip(found, version_plots(report.frame, found), strict=True):
        blocks: list[Block] = [[upgrades.verdict(step) for step in history.steps], *plots]
        blocks += [upgrades.PLOT_CAPTION] * len(plots)
        for step in history.steps:
            blocks += [upgrades.changes(step), upgrades.default_kernels(step)]
            if remarks := upgrades.remarks(step):
                blocks.append(" ".join([f"{upgrades.title(step)}.", *remarks]))
        run, is_repeated = history.run, sum(h.vendor == history.vendor for h in found) > 1
        where = f" ({run.gpu or 'CPU'}, run {run.run})" * is_repeated
        parts.append(Part(f"Upgrading {history.vendor}{where}", blocks))
    return parts


def _has_content(block: Block) -> bool:
    return bool(block.rows if isinstance(block, Table) else block)
