"""`--shapes FILE`: a table or JSON with a column for each axis. Others may be left empty."""

import csv
import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from narrowbench.harness.records.cases import Shape
from narrowbench.harness.records.operations import descriptions
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.limits import MAX_DIMENSION
from narrowbench.matrix.base.user_files import parse_json, read_text
from narrowbench.matrix.catalog.shape_text import axis_name

MOST_SHAPES = 20_000
_DELIMITERS = ",;\t| "
_MOST_TITLE_LINES = 100
_ONLY_SIZES = re.compile(r'[\s,;|"]*+\d++([\s,;|"]++\d++)++[\s,;|"]*')
# A spreadsheet's errors, such as #N/A, are no comments.
_REMARK = re.compile(r"```|#(?![A-Z/0]+[!?]$|N/A$)")
_TOTAL = re.compile(r"(grand |sub)?(total|sum)s?:?", re.IGNORECASE)

# Where a shape stands, and its names and values.
Entry = tuple[str, Iterable[tuple[str, Any]]]


def read_shapes(path: Path) -> list[Shape]:
    text = read_text(path)
    is_json = path.suffix.lower() in (".json", ".jsonl") or re.match(r"\s*(\[\s*)?\{", text)
    shapes = []
    for place, fields in _json_entries(text, path) if is_json else _table_entries(text, path):
        shapes.append(_shape(fields, place))
        if len(shapes) > MOST_SHAPES:
            raise UsageError(f"{path} holds more than the limit of {MOST_SHAPES} shapes")
    if not shapes:
        raise UsageError(f"{path} holds no shapes")
    return shapes


@functools.cache
def _forms() -> list[tuple[str, ...]]:
    """The axes of each kind of shape, those of the most operations first."""
    counts = Counter(operation.axes for operation in descriptions().values())
    return [axes for axes, _ in counts.most_common()]


@functools.cache
def _axes() -> set[str]:
    return {axis for axes in _forms() for axis in axes}


def _names_a_shape(names: list[str]) -> bool:
    return any(set(axes) <= set(names) for axes in _forms())


def _json_entries(text: str, path: Path) -> Iterator[Entry]:
    lines = [(n, line) for n, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if len(lines) > 1 and all(re.fullmatch(r"\s*\{.*\}\s*", line) for _, line in lines):
        entries = [(f"line {n}", parse_json(line, f"{path}, line {n}")) for n, line in lines]
    else:
        found = parse_json(text, path)
        if isinstance(found, dict):
            lists = [value for value in found.values() if isinstance(value, list)]
            found = found.get("shapes") or (lists[0] if len(lists) == 1 else [found])
        listed = found if isinstance(found, list) else [found]
        entries = [(f"entry {n}", entry) for n, entry in enumerate(listed, start=1)]
    for place, entry in entries:
        if not isinstance(entry, dict):
            raise UsageError(f'{path}, {place} is not like {{"m": 64, "n": 7168, "k": 2048}}')
        yield f"{path}, {place}", entry.items()


def _table_entries(text: str, path: Path) -> Iterator[Entry]:
    lines = [f"{line}\n" for line in text.split("\n")]
    start, delimiter, header = _find_header(lines[:_MOST_TITLE_LINES], path)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            place, filled = f"{path}, line {start + reader.line_num}", _trimmed(cells)
            if _names(filled) == header or _is_no_shape(filled, header):
                continue
            # A short line could pass for the shape of an operation with fewer axes.
            if len(filled) > len(header) or _axes() & set(header[len(cells) :]):
                raise UsageError(f"{place} has {len(filled)} values for {len(header)} columns")
            yield place, zip(header, filled, strict=False)
    except csv.Error as error:
        raise UsageError(f"{path}, line {start + reader.line_num}: {error}") from error


def _is_no_shape(cells: list[str], header: list[str]) -> bool:
    """A blank line, a rule, a comment, a code fence or a row of totals."""
    is_blank = not any(cell.strip("-: ") for cell in cells)
    if cells and header[0] not in _axes() and re.fullmatch(r"# ?\d+", cells[0]):
        return False  # A row's own number.
    return is_blank or bool(_REMARK.match(cells[0])) or any(map(_TOTAL.fullmatch, cells))


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """Give its index, its delimiter and its names. What stands above it is a title."""
    for index, line in enumerate(lines):
        if _ONLY_SIZES.fullmatch(line):
            raise UsageError(
                f"{path}, line {index + 1} holds sizes, but no header is above it; add one, "
                f"such as {','.join(_forms()[0])}"
            )
        for delimiter in _DELIMITERS:
            if names := _header(lines[index:], delimiter):
                return index, delimiter, names
    forms = ", or ".join(map(_listed, _forms()))
    raise UsageError(f"{path} has no header with the columns {forms}")


def _listed(axes: tuple[str, ...]) -> str:
    return " and ".join(filter(None, [", ".join(axes[:-1]), axes[-1]]))


def _header(lines: list[str], delimiter: str) -> list[str] | None:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        names = _names(_trimmed(next(reader)))
        if not _names_a_shape(names) or (delimiter == " " and set(names) - _axes()):
            return None
        below = next(
            (cells for cells in map(_trimmed, reader) if not _is_no_shape(cells, names)), []
        )
    except csv.Error:
        return None
    # A title can name the columns too. Then the real header is below it.
    is_title = _names_a_shape(_names(below)) and _names(below) != names
    return None if is_title else names


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _names(cells: list[str]) -> list[str]:
    return [axis_name(cell.lstrip("# \ufeff")) for cell in cells]


def _shape(fields: Iterable[tuple[str, Any]], place: str) -> Shape:
    given: dict[str, Any] = {}
    for key, value in fields:
        if (name := axis_name(key)) in given:
            raise UsageError(f"{place} gives {name} twice")
        if name in _axes():
            given[name] = value
    texts = {name: str(value).strip() for name, value in given.items() if value not in (None, "")}
    # The least form that has every axis that is given.
    axes = min((axes for axes in _forms() if texts.keys() <= set(axes)), key=len, default=None)
    if axes is None:
        raise UsageError(f"{place} gives {', '.join(texts)}, which no operation has together")
    if absent := [axis for axis in axes if axis not in texts]:
        raise UsageError(f"{place} has no {absent[0]}")
    return {axis: _size(texts[axis], f"{place}: {axis} is {texts[axis][:40]!r}") for axis in axes}


def _size(text: str, what: str) -> int:
    """A size is whole, so 4,096 and 4.096 can only be 4096. 4.000 could be 4 or 4000."""
    if re.fullmatch(r"[1-9][0-9]{0,2}[.,]000", text):
        whole = text[:-4]
        raise UsageError(f"{what}, which could be {whole} or {whole}000; write it plainly")
    if re.fullmatch(r"[1-9][0-9]{0,2}([.,'_\s\u2019])[0-9]{3}(\1[0-9]{3})*((?!\1)[.,]0+)?", text):
        text = re.sub(r"\D", "", re.sub(r"[.,]0{1,2}$", "", text))
    if not re.fullmatch(r"\+?[0-9]{1,20}([.,][0-9]{0,20})?([eE]\+?[0-9]{1,2})?", text):
        raise UsageError(f"{what}, not a positive whole number")
    number = Decimal(text.replace(",", "."))
    if not 0 < number <= MAX_DIMENSION or number % 1:
        raise UsageError(f"{what}, not a whole number from 1 to {MAX_DIMENSION}")
    if int(number.as_tuple().exponent) > 0:
        raise UsageError(f"{what}, which has lost its last digits; write it plainly")
    return int(number)
