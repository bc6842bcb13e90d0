"""The rows of a table of numbers, as a spreadsheet, a script or a person wrote it."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from narrowbench.harness.records.text import counted
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError

if TYPE_CHECKING:
    from _csv import Reader

_DELIMITERS = ",;\t| "
_MOST_TITLE_LINES = 100
_ONLY_SIZES = re.compile(r'[\s,;|"]*+\d++([\s,;|"]++\d++)++[\s,;|"]*')
_NUMBER = re.compile(r"[0-9][0-9.,'_\s]*")
# A spreadsheet's errors, such as #N/A, are no comments.
_REMARK = re.compile(r"```|#(?![A-Z/0]+[!?]$|N/A$)")
_TOTAL = re.compile(r"(grand |sub)?(total|sum)s?:?", re.IGNORECASE)
_USUAL_MULTIPLE = 16  # Of a layer's sides.


@dataclass(frozen=True)
class Row:
    line: int  # The first, if a cell has several.
    cells: list[str]
    text: str


@dataclass(frozen=True)
class Columns:
    """The columns that one kind of table has."""

    names_of: Callable[[Iterable[str]], list[str | None]]  # By their titles. None is any other.
    forms: list[tuple[str, ...]]  # Each is enough for a row.

    def are_enough(self, titles: Iterable[str]) -> bool:
        named = set(self.names_of(titles))
        return any(named.issuperset(form) for form in self.forms)


class NoHeaderError(UsageError):
    pass


class TextTable:
    def __init__(self, text: str, path: Path, columns: Columns) -> None:
        self._path, self._lines = path, [f"{line}\n" for line in text.split("\n")]
        self._start, self._delimiter, self.titles = _find_header(self._lines, path, columns)
        self._columns, self._axes = columns, columns.names_of(self.titles)
        # The lines that hold sizes but give no row, by the reason.
        self.skipped: dict[str, list[int]] = {}

    def rows(self) -> Iterator[Row]:
        for line, text in enumerate(self._lines[: self._start], start=1):
            self._skip_if_sized(Row(line, self._split(text), text), "above the header")
        totals = _Totals(self._axes, self._columns)
        for row in self._body:
            if self._is_comment(row):
                self._skip_if_sized(row, "commented out")
            elif totals.is_total(row.cells):
                self.skipped.setdefault("a total", []).append(row.line)
            else:
                self._require_whole(row)
                totals.add(row.cells)
                yield row

    def warn_of_skipped(self) -> None:
        for reason, lines in self.skipped.items():
            numbers, plural = terminal.some(list(map(str, lines))), "s" * (len(lines) > 1)
            terminal.warn(f"{self._path}: skipped line{plural} {numbers} ({reason})")

    def _skip_if_sized(self, row: Row, reason: str) -> None:
        if sum(bool(_NUMBER.fullmatch(cell.lstrip("# "))) for cell in row.cells) > 1:
            self.skipped.setdefault(reason, []).append(row.line)

    @cached_property
    def _body(self) -> list[Row]:
        """Give the rows, without blank lines, rules and repeats of the header."""
        header = [title.lower() for title in self.titles]
        return [
            row
            for row in self._records()
            if not _is_blank(row.cells)
            if [cell.lower() for cell in _trimmed(row.cells)] != header
        ]

    def _records(self) -> Iterator[Row]:
        first = self._start
        reader = _reader(self._lines[first:], self._delimiter)
        try:
            for cells in reader:
                end = self._start + reader.line_num
                if self._hides_a_row(cells):
                    raise self._error(first + 1, "opens a quote that takes in the rows below it")
                yield Row(first + 1, [cell.strip() for cell in cells], self._lines[first])
                first = end
        except csv.Error as error:
            raise self._error(first + 1, f"cannot be read: {error}") from error

    def _split(self, line: str) -> list[str]:
        """Split one line into cells, on its own and whatever its quotes."""
        cells = line.split(self._delimiter.strip(" ") or None)
        return [cell.strip().strip('"') for cell in cells]

    def _hides_a_row(self, cells: list[str]) -> bool:
        inside = (line for cell in cells if "\n" in cell for line in cell.split("\n"))
        return any(self._has_sizes(self._split(line)) for line in inside)

    def _has_sizes(self, cells: list[str]) -> bool:
        pairs = zip(self._axes, map(str.strip, cells), strict=False)
        filled = [cell for axis, cell in pairs if axis and cell]
        return len(filled) > 1 and all(map(_NUMBER.fullmatch, filled))

    def _is_comment(self, row: Row) -> bool:
        """Tell whether a row is a comment.

        A label may start with # too, if it is numbered or in quotes.
        """
        may_be_label = self._axes[0] is None and any(map(_NUMBER.fullmatch, row.cells))
        if may_be_label and re.match(r'\s*("|# ?\d)', row.text):
            return False
        return bool(_REMARK.match(row.cells[0]))

    def _require_whole(self, row: Row) -> None:
        filled = _trimmed(row.cells)
        # A short line could pass for the shape of an operation with fewer axes.
        if len(filled) > len(self.titles) or any(self._axes[len(row.cells) :]):
            values, columns = counted(len(filled), "value"), counted(len(self.titles), "column")
            raise self._error(row.line, f"has {values} for {columns}")
        if self._delimiter in ", " and (number := self._split_number(row, filled)):
            raise self._error(
                row.line,
                f"has {self._delimiter.join(number)}, which may be one size or two cells; "
                f"write {''.join(number)}, or put the last cell in quotes",
            )

    def _split_number(self, row: Row, filled: list[str]) -> tuple[str, str] | None:
        """Find two cells that are really one number.

        A thousands separator makes two cells of one, and pushes a size into the next column.
        """
        last = len(filled) - 1
        if row.text.rstrip().endswith('"'):
            return None
        is_stray = not self._axes[last] and filled[last].isdecimal() and self._is_text(last)
        for index, (left, right) in enumerate(itertools.pairwise(filled)):
            if not (self._axes[index] and re.fullmatch(r"[1-9]\d{0,2} \d{3}", f"{left} {right}")):
                continue
            if right[0] == "0" and (self._axes[index + 1] or int(left) < 2 * _USUAL_MULTIPLE):
                return left, right
            sizes = [left + right] if index + 1 == last else [left + right, filled[last]]
            if is_stray and not any(int(size[-4:]) % _USUAL_MULTIPLE for size in sizes):
                return left, right
        return None

    def _is_text(self, column: int) -> bool:
        """Tell whether at least half of the rows have no number in this column."""
        return 2 * self._numbers_by_column[column] <= len(self._body)

    @cached_property
    def _numbers_by_column(self) -> Counter[int]:
        cells = (pair for row in self._body for pair in enumerate(row.cells))
        return Counter(column for column, cell in cells if _NUMBER.fullmatch(cell))

    def _error(self, line: int, cause: str) -> UsageError:
        return UsageError(f"{self._path}, line {line} {cause}")


class _Totals:
    """`sum` may also be a layer's name, so a row is a total only if it adds up."""

    def __init__(self, axes: list[str | None], columns: Columns) -> None:
        self._axes, self._columns = axes, columns
        self._whole, self._part = Counter[str](), Counter[str]()  # The part since the last total.

    def add(self, cells: list[str]) -> None:
        for sums in (self._whole, self._part):
            sums.update(self._sizes(cells), rows=1)

    def is_total(self, cells: list[str]) -> bool:
        if not any(map(_TOTAL.fullmatch, cells)):
            return False
        sizes, both = self._sizes(cells), (self._whole, self._part)
        adds_up = any(sums["rows"] > 1 and sizes.items() <= sums.items() for sums in both)
        if adds_up or not self._columns.are_enough(sizes) or self._lacks_a_name(cells):
            self._part.clear()
            return True
        return False

    def _lacks_a_name(self, cells: list[str]) -> bool:
        """Say whether the word stands where a number must, so that it names nothing."""
        pairs = zip(self._axes, cells, strict=False)
        return any(axis and _TOTAL.fullmatch(cell) for axis, cell in pairs)

    def _sizes(self, cells: list[str]) -> dict[str, int]:
        return {
            axis: int(re.sub(r"[.,]0{1,2}$|\D", "", cell[:40]))
            for axis, cell in zip(self._axes, cells, strict=False)
            if axis and _NUMBER.fullmatch(cell)
        }


def _reader(lines: list[str], delimiter: str) -> "Reader":
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _find_header(lines: list[str], path: Path, columns: Columns) -> tuple[int, str, list[str]]:
    """Find the header's index, delimiter and titles. What stands above it is a title."""
    lines = lines[:_MOST_TITLE_LINES]
    for index, line in enumerate(lines):
        if _ONLY_SIZES.fullmatch(line):
            raise NoHeaderError(
                f"{path}, line {index + 1} holds sizes, but no header is above it; add one, "
                f"such as {','.join(columns.forms[0])}"
            )
        for delimiter in _DELIMITERS:
            if titles := _header(lines[index:], delimiter, columns):
                return index, delimiter, titles
    listed = (
        " and ".join(filter(None, [", ".join(axes[:-1]), axes[-1]])) for axes in columns.forms
    )
    raise NoHeaderError(f"{path} has no header with the columns {', or '.join(listed)}")


def _header(lines: list[str], delimiter: str, columns: Columns) -> list[str] | None:
    names_of = columns.names_of
    records = map(_trimmed, _reader(lines, delimiter))
    try:
        titles = next(records)
        if not columns.are_enough(titles) or (delimiter == " " and not all(names_of(titles))):
            return None
        below = next((c for c in records if not _is_blank(c) and not _REMARK.match(c[0])), [])
    except csv.Error:
        return None
    # A title can name the columns too. Then the real header is below it.
    return None if columns.are_enough(below) and names_of(below) != names_of(titles) else titles


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip("-: ") for cell in cells)


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def whole_number(text: str, what: str, least: int, most: int) -> int:
    """Read a cell. 4,096 and 4.096 can only be 4096, but 4.000 could be 4 or 4000."""
    if re.fullmatch(r"[1-9][0-9]{0,2}[.,]000", text):
        whole = text[:-4]
        raise UsageError(f"{what}, which could be {whole} or {whole}000; write it plainly")
    if re.fullmatch(r"[1-9][0-9]{0,2}([.,'_\s\u2019])[0-9]{3}(\1[0-9]{3})*((?!\1)[.,]0+)?", text):
        text = re.sub(r"\D", "", re.sub(r"[.,]0{1,2}$", "", text))
    if not re.fullmatch(r"\+?[0-9]{1,20}([.,][0-9]{0,20})?([eE]\+?[0-9]{1,2})?", text):
        raise UsageError(f"{what}, not a {'positive ' * bool(least)}whole number")
    number = Decimal(text.replace(",", "."))
    if not least <= number <= most or number % 1:
        raise UsageError(f"{what}, not a whole number from {least} to {most}")
    if int(number.as_tuple().exponent) > 0:
        raise UsageError(f"{what}, which has lost its last digits; write it plainly")
    return int(number)
