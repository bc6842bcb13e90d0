"""What a report for people is made of, whatever its format."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from narrowbench.reports.plots import Plot
from narrowbench.reports.tables.table import Table

SUMMARY = ""  # The name of the first page.


@dataclass(frozen=True)
class Command:
    text: str


@dataclass(frozen=True)
class Links:
    """Links to other pages. A report that is all one text has no use for them."""

    lead: str
    pages: dict[str, str]  # The text of each link, by the name of its page.


# A string is a paragraph, and a list is bullets.
Block = str | list[str] | Table | Plot | Command | Links


@dataclass(frozen=True)
class DocumentPart:
    title: str
    blocks: list[Block] = field(default_factory=list)
    page: str = SUMMARY


def with_content(parts: Iterable[DocumentPart]) -> list[DocumentPart]:
    filled = (replace(part, blocks=list(filter(_has_content, part.blocks))) for part in parts)
    return [part for part in filled if part.blocks]


def _has_content(block: Block) -> bool:
    if isinstance(block, Links):
        return bool(block.pages)
    return bool(block.rows if isinstance(block, Table) else block)


def by_page(parts: list[DocumentPart]) -> dict[str, list[DocumentPart]]:
    pages: dict[str, list[DocumentPart]] = {}
    for part in parts:
        pages.setdefault(part.page, []).append(part)
    return pages


def file_names(texts: Iterable[str], taken: Iterable[str] = ()) -> dict[str, str]:
    """Give a safe and distinct file name for each text, which may be a user's."""
    names: dict[str, str] = {}
    used = set(taken)
    for text in dict.fromkeys(texts):
        name = stem = re.sub("[^a-z0-9]+", "-", text.lower())[:60].strip("-") or "unnamed"
        count = 1
        while name in used:
            name = f"{stem}-{(count := count + 1)}"
        used.add(name)
        names[text] = name
    return names
