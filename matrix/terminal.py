"""What a person sees. Messages go to stderr, and tables to stdout."""

import itertools
import shutil
import sys
import textwrap

from reports.table import Table, printable

_GAP = "  "
_NARROWEST = 12


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def show_tables(tables: list[Table]) -> None:
    """rich's tables would take longer to draw than `list` takes to run."""
    is_terminal = sys.stdout.isatty()
    width = shutil.get_terminal_size().columns if is_terminal else sys.maxsize
    for table in tables:
        title = printable(table.title)
        lines = [f"\033[1m{title}\033[0m" if is_terminal else title, "", *_lines(table, width), ""]
        lines += [*textwrap.wrap(printable(table.caption), width), ""] if table.caption else []
        encoding = sys.stdout.encoding or "utf-8"
        print("\n".join(lines).encode(encoding, errors="replace").decode(encoding))


def _lines(table: Table, room: int) -> list[str]:
    rows = [list(map(printable, row)) for row in (table.headers, *table.rows)]
    widths = [max(1, *map(len, column)) for column in zip(*rows, strict=True)]
    while sum(widths) + len(_GAP) * len(widths) > room and max(widths) > _NARROWEST:
        widths[widths.index(max(widths))] -= 1
    rows.insert(1, ["-" * width for width in widths])
    aligns = [">" if index in table.numeric else "<" for index in range(len(widths))]
    lines = []
    for row in rows:
        wrapped = (
            textwrap.wrap(cell, width) if len(cell) > width else [cell]
            for cell, width in zip(row, widths, strict=True)
        )
        for parts in itertools.zip_longest(*wrapped, fillvalue=""):
            cells = zip(parts, aligns, widths, strict=True)
            lines.append(
                " " + _GAP.join(f"{p:{align}{width}}" for p, align, width in cells).rstrip()
            )
    return lines
