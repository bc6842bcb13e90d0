"""A table of finished text, for any renderer."""

from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    numeric: Container[int] = ()  # The columns to align right.
    caption: str = ""
    detail: bool = False  # Folded away, where the format can do that.
