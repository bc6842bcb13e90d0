"""What a person sees. Messages go to stderr, and tables to stdout."""

import shutil
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import replace

from narrowbench.harness.records.text import harmless
from narrowbench.reports.tables.table import Table, printable, with_columns

_GAP, _NARROWEST = 2, 12
_MOST_NAMED = 12


def say(message: str) -> None:
    print(harmless(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"narrowbench: {message}")


def some(names: list[str]) -> str:
    """List as many names as fit in one message, and count the rest."""
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)


def show_text(text: str | list[str]) -> None:
    """Print a paragraph, or a list of bullets."""
    if isinstance(text, str):
        _show([*textwrap.wrap(printable(text), _width()), ""])
    else:
        wrapper = textwrap.TextWrapper(_width(), initial_indent="- ", subsequent_indent="  ")
        _show([*(wrapper.fill(printable(line)) for line in text), ""])


def show_tables(tables: list[Table]) -> None:
    for table in tables:
        title = printable(table.title)
        lines = [f"\033[1m{title}\033[0m" if sys.stdout.isatty() else title, ""]
        for part in _side_by_side(table, _width()):
            lines += [*_lines(part, _width()), ""]
        _show(lines)
        if table.caption:
            show_text(table.caption)


def _width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def _show(lines: list[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, errors="replace").decode(encoding), flush=True)


def _side_by_side(table: Table, room: int) -> Iterator[Table]:
    """Split a table that has key columns and is too wide, and repeat those in each part."""
    widths = [_GAP + max(map(len, own)) for own in zip(table.headers, *table.rows, strict=True)]
    parts, keys = [list[int]()], list(range(table.keys))
    for column in range(table.keys, len(widths)):
        if keys and parts[-1] and sum(widths[at] for at in (*keys, *parts[-1], column)) > room:
            parts.append([])
        parts[-1].append(column)
    for part in parts:
        shown = with_columns(table, [*keys, *part])
        is_split = len(parts) > 1
        rows = [row for row in shown.rows if not is_split or {*row[table.keys :]} != {"-"}]
        yield replace(shown, rows=rows)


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
