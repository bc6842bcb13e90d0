"""The summary: the answer first, and short enough to paste into a pull request."""

from narrowbench.harness.records.operations.servers import SUITE
from narrowbench.reports.analysis.comparison_rules import competes
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.output.document import Block, DocumentPart, with_content
from narrowbench.reports.tables import caveats, figures, summary
from narrowbench.reports.tables.servers import server_tables
from narrowbench.reports.tables.suites import FASTEST, suite_tables
from narrowbench.reports.tables.table import Table

MOST_FAULTS = 20
_MARKS = {
    FASTEST: "the fastest on its row, and is shared where the noise could explain the gap",
    caveats.MARK: "a caveat: a known limit of that kernel, named below",
    figures.UNTUNED: "a kernel with no tuned configuration for this GPU",
    figures.HOST_BOUND: "a kernel that takes far longer to launch than to run",
}
_ERRORS = (
    "Errors are relative L2 distances, the largest over the shapes. Quantising is what the number "
    "format loses, and a kernel's figure is how far it is from the exact answer in that format."
)


def _legend(tables: list[Table]) -> str:
    """Explain the marks that these tables of times have."""
    text = " ".join(cell for table in tables for row in table.rows for cell in row)
    marks = [f"{mark} marks {meaning}." for mark, meaning in _MARKS.items() if mark in text]
    wrong = ["A wrong kernel failed the check of its output, so it has no time."] * (
        "wrong" in text
    )
    dash = "A dash in place of a time is a case that the kernel or its engine refuses."
    return " ".join([*marks, *wrong, dash, _ERRORS])


def summary_parts(report: Report) -> list[DocumentPart]:
    results, frame = report.results, report.frame
    suites = suite_tables(report.sections)
    times = [own.comparison() for own in suites]
    tally = f"{summary.tally(frame)} A cell is one kernel on one shape and variant."
    opening: list[Block] = [tally, summary.alarms(results, frame), _legend(times) * bool(times)]
    faults = summary.faults(frame)
    if (more := len(faults) - MOST_FAULTS) > 0:
        faults[MOST_FAULTS:] = [f"The full report has {more} more."]
    kernels = frame[frame["suite"] != SUITE]  # Servers are never ranked against each other.
    notes = [*summary.about_rounds(results, frame), *summary.cautions(kernels)]
    if not all(map(competes, frame["impl"].unique())):
        notes.append("Emulations and narrowbench's own kernels show only where no library's ran.")
    return with_content(
        [
            DocumentPart("", opening),
            *(
                DocumentPart(own.title, [own.answer(), table, own.accuracy()])
                for own, table in zip(suites, times, strict=True)
            ),
            DocumentPart("Real servers", [*server_tables(results)]),
            DocumentPart("Faults and caveats", [[*faults, *summary.caveat_lines(frame)]]),
            DocumentPart(
                "How it was measured",
                [[*summary.setting(results, frame), *notes, *summary.not_measured(results, frame)]],
            ),
        ]
    )
