"""Show the outcome of `compare` or `reproduce`."""

import os
import sys

from narrowbench.matrix.base import terminal
from narrowbench.reports.compare import Comparison, Conclusion
from narrowbench.reports.output import comparison as render
from narrowbench.reports.tables.comparison import further_tables, warnings, worst_cells
from narrowbench.reports.tables.table import printable

# A longer table of details would push the verdict off the screen.
_MOST_DETAILS = 20


def show_comparison(comparison: Comparison, conclusion: Conclusion, form: str) -> int:
    """Show a comparison in this format, and give the exit status."""
    # Whatever becomes of stdout, a person or a log gets the verdict, and only once.
    if form != "text" or not os.path.sameopenfile(1, 2):
        cautions = [] if form == "text" else warnings(comparison)
        for line in (conclusion.text, comparison.tally, *cautions):
            terminal.say(printable(line))
    if form == "text":
        _show_text(comparison, conclusion)
    else:
        write = render.as_markdown if form == "md" else render.as_json
        sys.stdout.buffer.write(write(comparison, conclusion).encode())
    sys.stdout.flush()
    return conclusion.status


def _show_text(comparison: Comparison, conclusion: Conclusion) -> None:
    tables = further_tables(comparison)
    long = [table for table in tables if table.detail and len(table.rows) > _MOST_DETAILS]
    left_out = [f"{table.title}: {len(table.rows)}, which --format md lists." for table in long]
    _show_lines([conclusion.text, comparison.tally])
    terminal.show_tables(worst_cells(comparison))
    _show_lines([*warnings(comparison), *left_out])
    shown = [table for table in tables if table not in long]
    terminal.show_tables(shown)
    if sys.stdout.isatty() and sum(len(table.rows) for table in shown) > _MOST_DETAILS:
        _show_lines([conclusion.text])


def _show_lines(lines: list[str]) -> None:
    if lines:
        text, encoding = "\n".join(map(printable, lines)), sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, errors="replace").decode(encoding), end="\n\n")
