"""What a person sees. Messages go to stderr, and tables to stdout."""

import shutil
import sys
import textwrap

from narrowbench.harness.records.text import harmless
from narrowbench.reports.tables.table import Table, printable

_GAP, _NARROWEST = 2, 12
_MOST_NAMED = 12


def say(message: str) -> None:
    print(harmless(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"narrowbench: {message}")


def some(names: list[str]) -> str:
    """A list that stays short enough for one message."""
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)


def show_tables(tables: list[Table]) -> None:
    is_terminal = sys.stdout.isatty()
    width = shutil.get_terminal_size().columns if is_terminal else sys.maxsize
    for table in tables:
        title = printable(table.title)
        lines = [f"\033[1m{title}\033[0m" if is_terminal else title, "", *_lines(table, width), ""]
        lines += [*textwrap.wrap(printable(table.caption), width), ""] if table.caption else []
        encoding = sys.stdout.encoding or "utf-8"
        print("\n".join(lines).encode(encoding, errors="replace").decode(encoding))


def _lines(table: Table, room: int) -> list[str]:
    from tabulate import tabulate  # Slow to import, and --help has no use for it.

    rows = [list(map(printable, row)) for row in (table.headers, *table.rows)]
    widths = [max(1, *map(len, column)) for column in zip(*rows, strict=True)]
    while sum(widths) + _GAP * len(widths) > room and max(widths) > _NARROWEST:
        widths[widths.index(max(widths))] -= 1
    # As the first row, the headers get no margin of their own.
    header, *body = (
        [
            textwrap.fill(cell, width) if len(cell) > width else cell
            for cell, width in zip(row, widths, strict=True)
        ]
        for row in rows
    )
    return tabulate(
        [header, ["-" * width for width in widths], *body],
        tablefmt="plain",
        disable_numparse=True,
        colalign=["right" if index in table.numeric else "left" for index in range(len(widths))],
    ).splitlines()
