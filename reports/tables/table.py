"""A table of finished text, for any renderer."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

_LONG = 20


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    numeric: Container[int] = ()  # The columns to align right.
    caption: str = ""
    detail: bool = False
    links: Mapping[str, str] = field(default_factory=dict)  # A page, by a row's first cell.
    keys: int = 0  # The first columns, which a terminal repeats if it must split the table.

    @property
    def is_folded(self) -> bool:
        return self.detail or len(self.rows) > _LONG


def without_empty_columns(table: Table) -> Table:
    kept = [i for i in range(len(table.headers)) if any(row[i] != "-" for row in table.rows)]
    return with_columns(table, kept)


def with_columns(table: Table, kept: list[int]) -> Table:
    return replace(
        table,
        headers=[table.headers[index] for index in kept],
        rows=[[row[index] for index in kept] for row in table.rows],
        numeric=[place for place, index in enumerate(kept) if index in table.numeric],
    )


def printable(text: str) -> str:
    """Put text on one line, without characters that a terminal or an XML parser would act on."""
    if not text.isprintable():
        text = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(text.split())
