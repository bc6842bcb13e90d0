"""Show the outcome of `compare` or `reproduce`."""

import sys

from narrowbench.matrix.base import terminal
from narrowbench.reports.compare import Comparison, Conclusion
from narrowbench.reports.output import comparison as render
from narrowbench.reports.tables.comparison import tables, warnings


def show_comparison(comparison: Comparison, conclusion: Conclusion, form: str) -> int:
    """Give the exit status."""
    if form == "text":
        terminal.show_tables(tables(comparison))
    else:
        write = render.as_markdown if form == "md" else render.as_json
        sys.stdout.buffer.write(write(comparison, conclusion).encode())
    sys.stdout.flush()
    for line in (*warnings(comparison), comparison.tally, conclusion.text):
        terminal.say(line)
    return conclusion.status
