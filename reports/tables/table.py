"""A table of finished text, for any renderer."""

from collections.abc import Container
from dataclasses import dataclass

_LONG = 20


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    numeric: Container[int] = ()  # The columns to align right.
    caption: str = ""
    detail: bool = False

    @property
    def is_folded(self) -> bool:
        return self.detail or len(self.rows) > _LONG


def printable(text: str) -> str:
    """On one line, and without characters that a terminal or an XML parser would act on."""
    if not text.isprintable():
        text = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(text.split())
