"""The summary: the answer first, and short enough to paste into a pull request."""

from narrowbench.reports.analysis.report import Report
from narrowbench.reports.output.parts import Block, Part, with_content
from narrowbench.reports.tables import caveats, summary
from narrowbench.reports.tables.suites import FASTEST, suite_tables

MOST_FAULTS = 20
_LEGEND = (
    f"A cell is one kernel on one case. {FASTEST} marks the fastest and any that it does not beat "
    f"beyond the noise, {caveats.MARK} a caveat, and - an unsupported case. An error is the "
    "largest relative L2 distance over the shapes: Format is what quantising costs, and a kernel's "
    "is what it adds."
)


def summary_parts(report: Report) -> list[Part]:
    results, frame = report.results, report.frame
    opening: list[Block] = [f"{summary.tally(frame)} {_LEGEND}", summary.alarms(results, frame)]
    faults = summary.faults(frame)
    if (more := len(faults) - MOST_FAULTS) > 0:
        faults[MOST_FAULTS:] = [f"The full report has {more} more."]
    notes = [*summary.about_rounds(results, frame), *summary.cautions(frame)]
    return with_content(
        [
            Part("", opening),
            *(
                Part(own.title, [own.answer(), own.comparison(), own.accuracy()])
                for own in suite_tables(report.sections)
            ),
            Part("Faults and caveats", [[*faults, *summary.caveat_lines(frame)]]),
            Part(
                "How it was measured",
                [[*summary.setting(results, frame), *notes, *summary.not_measured(results, frame)]],
            ),
        ]
    )
