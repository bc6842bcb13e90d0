"""The Markdown report."""

import functools
import html
import re

from tabulate import DataRow, TableFormat, tabulate

from narrowbench.reports.output.outline import Block, Command, Part
from narrowbench.reports.plots import FOLDER, Plot
from narrowbench.reports.tables.table import Table, printable

# An underscore inside a word is not emphasis. On GitHub, two colons can make an emoji, and a web
# address becomes a link.
_SPECIAL = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
# At the start of a paragraph or bullet, these would begin a list or a rule.
_LIST_MARK = re.compile(r"^(\d*)([-+.)=])")


def render_markdown(title: str, parts: list[Part], *, links_plots: bool) -> str:
    blocks = [f"# {escape(title)}"]
    for part in parts:
        blocks.append(f"## {escape(part.title)}")
        for block in part.blocks:
            blocks += (
                _block(block, folds=part is not parts[0])
                if links_plots or not isinstance(block, Plot)
                else []
            )
    return "\n\n".join(blocks) + "\n"


def _block(block: Block, *, folds: bool) -> list[str]:
    match block:
        case Table():
            return _table(block, block.is_folded and folds)
        case Plot():
            return [f"![{escape(block.title)}]({FOLDER}/{block.file})"]
        case Command():
            return [f"```sh\n{block.text}\n```"]
        case list():
            return bullets(block)
    return [_sentence(block)]


@functools.lru_cache(maxsize=1 << 16)
def escape(text: str) -> str:
    """Keep text as text, on one line."""
    return _SPECIAL.sub(r"\\\g<0>", html.escape(printable(text), quote=False))


def _sentence(text: str) -> str:
    return _LIST_MARK.sub(r"\1\\\2", escape(text))


def bullets(lines: list[str]) -> list[str]:
    """One block, or none."""
    return ["\n".join(f"- {_sentence(line)}" for line in lines)] if lines else []


def table_blocks(tables: list[Table]) -> list[str]:
    return [block for table in tables for block in _table(table, table.detail)]


def _pipes(table: Table) -> TableFormat:
    """GitHub's table, with a rule that is as short as it can be."""
    marks = ("--:" if index in table.numeric else "---" for index in range(len(table.headers)))
    rule, row = f"|{'|'.join(marks)}|", DataRow("| ", " | ", " |")
    return TableFormat(None, lambda widths, aligns: rule, None, None, row, row, 0, None)


def _table(table: Table, is_folded: bool) -> list[str]:
    # Text is not padded, since one long reason would widen every line of its table.
    grid = tabulate(
        [list(map(escape, row)) for row in table.rows],
        list(map(escape, table.headers)),
        tablefmt=_pipes(table),
        disable_numparse=True,
        stralign=None,
    )
    body = [grid]
    body += [_sentence(table.caption)] if table.caption else []
    if is_folded:
        summary = html.escape(printable(table.title))
        return [f"<details>\n<summary>{summary}</summary>", *body, "</details>"]
    return [f"### {escape(table.title)}", *body]
