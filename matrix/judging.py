"""Show the outcome of `compare` or `reproduce`."""

import sys

from matrix import terminal
from reports.compare import Comparison, Conclusion, render


def show_comparison(comparison: Comparison, conclusion: Conclusion, form: str) -> int:
    """Give the exit status."""
    if form == "text":
        terminal.show_tables(render.tables(comparison))
    else:
        write = render.as_markdown if form == "md" else render.as_json
        sys.stdout.buffer.write(write(comparison, conclusion).encode())
    sys.stdout.flush()
    for line in (*comparison.warnings, comparison.tally, conclusion.text):
        terminal.say(line)
    return conclusion.status
