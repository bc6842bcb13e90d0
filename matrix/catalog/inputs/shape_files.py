"""`--shapes FILE`: a table or JSON with a column for each axis. Others may be left empty."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from narrowbench.harness.records.cases import Shape
from narrowbench.harness.records.operations import descriptions
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import parse_json, read_text
from narrowbench.matrix.catalog.inputs.shape_columns import axes_of, forms, shape_columns, size_in
from narrowbench.matrix.catalog.inputs.shape_text import axis_name
from narrowbench.matrix.catalog.inputs.text_tables import TextTable

MOST_SHAPES = 20_000

# Where a shape stands, its columns' titles, and its values.
Entry = tuple[str, list[str], list[Any]]


def read_shapes(path: Path) -> list[Shape]:
    """Read a file of shapes.

    Say which columns and rows are not used, since they may change the work.
    """
    text = read_text(path)
    is_json = path.suffix.lower() in (".json", ".jsonl") or re.match(r"\s*(\[\s*)?\{", text)
    shapes, ignored = [], dict[str, None]()
    try:
        for place, titles, values in (_json_entries if is_json else _table_entries)(text, path):
            axes = axes_of(titles)
            ignored |= dict.fromkeys(_unused(titles, axes, values))
            shapes.append(_shape(axes, values, place))
            if len(shapes) > MOST_SHAPES:
                raise UsageError(f"{path} holds more than the limit of {MOST_SHAPES} shapes")
    finally:  # An ignored column is often why a row lacks an axis.
        _name_ignored(list(ignored), path)
    if not shapes:
        raise UsageError(f"{path} holds no shapes")
    return shapes


def _unused(titles: list[str], axes: list[str | None], values: list[Any]) -> Iterator[str]:
    for number, (title, axis, value) in enumerate(zip(titles, axes, values, strict=False), 1):
        if not axis and value not in (None, ""):
            yield title or f"#{number}"


def _name_ignored(titles: list[str], path: Path) -> None:
    if not titles:
        return
    fields = {name for operation in descriptions().values() for name in operation.fields}
    settable = [name for name in map(axis_name, titles) if name in fields]
    hint = f"; --set {settable[0]}=VALUE sets that for every shape" if settable else ""
    names = terminal.some([repr(title[:40]) for title in titles])
    terminal.warn(f"{path}: ignored the column{'s' * (len(titles) > 1)} {names}{hint}")


def _json_entries(text: str, path: Path) -> Iterator[Entry]:
    lines = [(n, line) for n, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if len(lines) > 1 and all(re.fullmatch(r"\s*\{.*\}\s*", line) for _, line in lines):
        entries = [(f"line {n}", parse_json(line, f"{path}, line {n}")) for n, line in lines]
    else:
        listed = _listed(parse_json(text, path), path)
        entries = [(f"entry {n}", entry) for n, entry in enumerate(listed, start=1)]
    for place, entry in entries:
        if not isinstance(entry, dict):
            raise UsageError(f'{path}, {place} is not like {{"m": 64, "n": 7168, "k": 2048}}')
        yield f"{path}, {place}", list(entry), list(entry.values())


def _listed(found: Any, path: Path) -> list[Any]:
    if not isinstance(found, dict):
        return found if isinstance(found, list) else [found]
    lists = [key for key, value in found.items() if isinstance(value, list)]
    if found.get("shapes"):
        key = "shapes"
    elif len(lists) == 1 and not shape_columns().are_enough(found):
        key = lists[0]
    else:
        return [found]
    if others := [repr(other[:40]) for other in found if other != key]:
        terminal.warn(f"{path}: read {key[:40]!r}, and ignored {terminal.some(others)}")
    return found[key] if key in lists else [found[key]]


def _table_entries(text: str, path: Path) -> Iterator[Entry]:
    table = TextTable(text, path, shape_columns())
    for row in table.rows():
        yield f"{path}, line {row.line}", table.titles, row.cells
    table.warn_of_skipped()


def _shape(axes: list[str | None], values: list[Any], place: str) -> Shape:
    given: dict[str, Any] = {}
    for axis, value in zip(axes, values, strict=False):
        if axis in given:
            raise UsageError(f"{place} gives {axis} twice")
        if axis:
            given[axis] = value
    texts = {name: str(value).strip() for name, value in given.items() if value not in (None, "")}
    # The least form that has every axis that is given.
    form = min((form for form in forms() if texts.keys() <= set(form)), key=len, default=None)
    if form is None:
        raise UsageError(f"{place} gives {', '.join(texts)}, which no operation has together")
    if absent := [axis for axis in form if axis not in texts]:
        raise UsageError(f"{place} has no {absent[0]}")
    return {axis: size_in(texts[axis], f"{place}: {axis} is {texts[axis][:40]!r}") for axis in form}
