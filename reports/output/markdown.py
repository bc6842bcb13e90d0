"""The Markdown report."""

import functools
import html
import re

from tabulate import DataRow, TableFormat, tabulate

from narrowbench.reports.output.document import (
    SUMMARY,
    Block,
    Command,
    DocumentPart,
    Links,
    by_page,
)
from narrowbench.reports.output.formats import PAGES, ReportFormat
from narrowbench.reports.plots import FOLDER, Plot
from narrowbench.reports.tables.table import Table, printable

# An underscore inside a word is not emphasis. On GitHub, two colons can make an emoji, and a web
# address becomes a link.
_SPECIAL = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
# At the start of a paragraph or bullet, these would begin a list or a rule. A flag would not.
_LIST_MARK = re.compile(r"^(?!--[a-z])(\d*)([-+.)=])")


def render_markdown(title: str, parts: list[DocumentPart]) -> str:
    """Write every page as one Markdown text."""
    return _page(f"# {escape(title)}", parts, None)


def markdown_files(title: str, parts: list[DocumentPart]) -> dict[str, str]:
    """Give the Markdown files by name: the summary, and then the pages that it links to."""
    files, first = {}, ReportFormat.MARKDOWN.file
    for page, own in by_page(parts).items():
        name, root, heading = first, "", f"# {escape(title)}"
        if page != SUMMARY:
            name, root = f"{PAGES}/{page}.md", "../"
            heading += f", {page}\n\n[Back to the summary]({root}{first})"
        files[name] = _page(heading, own, root)
    return files


def _page(heading: str, parts: list[DocumentPart], root: str | None) -> str:
    """Write one page.

    Pages and plots are linked only if the way to the report's folder is given.
    """
    blocks = [heading]
    for part in parts:
        folds = part.page != SUMMARY
        body = [text for block in part.blocks for text in _block(block, folds, root)]
        blocks += [f"## {escape(part.title)}", *body] if body and part.title else body
    return "\n\n".join(blocks) + "\n"


def _block(block: Block, folds: bool, root: str | None) -> list[str]:
    match block:
        case Table():
            return _table(block, block.is_folded and folds, root)
        case Plot():
            image = f"![{escape(block.title)}]({root}{FOLDER}/{block.file})"
            return [] if root is None else [image]
        case Links():
            links = ", ".join(_link(text, page, root) for page, text in block.pages.items())
            return [] if root is None else [f"{_sentence(block.lead)} {links}."]
        case Command():
            return [f"```sh\n{block.text}\n```"]
        case list():
            return bullets(block)
    return [_sentence(block)]


def _link(text: str, page: str | None, root: str | None) -> str:
    return (
        f"[{escape(text)}]({root}{PAGES}/{page}.md)" if page and root is not None else escape(text)
    )


@functools.lru_cache(maxsize=1 << 16)
def escape(text: str) -> str:
    """Keep text as text, on one line."""
    return _SPECIAL.sub(r"\\\g<0>", html.escape(printable(text), quote=False))


def _sentence(text: str) -> str:
    return _LIST_MARK.sub(r"\1\\\2", escape(text))


def bullets(lines: list[str]) -> list[str]:
    """Write lines as one block of bullets, or as no block if there are none."""
    return ["\n".join(f"- {_sentence(line)}" for line in lines)] if lines else []


def table_blocks(tables: list[Table]) -> list[str]:
    return [block for table in tables for block in _table(table, table.detail)]


def _pipes(table: Table) -> TableFormat:
    """Give the format of GitHub's tables, with a rule that is as short as it can be."""
    marks = ("--:" if index in table.numeric else "---" for index in range(len(table.headers)))
    rule, row = f"|{'|'.join(marks)}|", DataRow("| ", " | ", " |")
    return TableFormat(None, lambda widths, aligns: rule, None, None, row, row, 0, None)


def _table(table: Table, is_folded: bool, root: str | None = None) -> list[str]:
    # Text is not padded, since one long reason would widen every line of its table.
    grid = tabulate(
        [
            [_link(first, table.links.get(first), root), *map(escape, rest)]
            for first, *rest in table.rows
        ],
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
