"""`--set routing=FILE`: how many tokens a user saw go to each expert."""

import csv
import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.routing import BUILT_IN, counts_file
from narrowbench.harness.records.text import counted
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import parse_json, read_text
from narrowbench.matrix.catalog.inputs.text_tables import (
    Columns,
    NoHeaderError,
    TextTable,
    whole_number,
)

_Item = TypeVar("_Item")
_COLUMNS = ("count", "counts", "tokens")
_MOST_EXPERTS, _MOST_TOKENS = 1 << 20, 1 << 53


class Routings:
    def __init__(self) -> None:
        self._counts: dict[str, tuple[Path, list[int]]] = {}

    @property
    def files(self) -> dict[str, bytes]:
        items = self._counts.items()
        return {counts_file(name): json.dumps(counts).encode() for name, (_, counts) in items}

    def named(self, text: str) -> str:
        """Give the name of a routing, which is built in or a file.

        A file is named after its counts, so that results from other counts are kept apart.
        """
        if text.lower() in BUILT_IN:
            return text.lower()
        if not (path := Path(text).expanduser()).is_file():
            choices = ", ".join(BUILT_IN)
            raise UsageError(
                f"--set: routing cannot be {text!r}; give {choices} or a file of counts"
            )
        counts = _read_counts(path)
        name = f"counts_{hashlib.sha256(json.dumps(counts).encode()).hexdigest()[:8]}"
        self._counts[name] = path, counts
        return name

    def fitting(self, items: list[_Item], case_of: Callable[[_Item], Case]) -> list[_Item]:
        """Leave out the layers that a file does not describe. It must describe one."""
        misfits = {index: self._misfit(case_of(item)) for index, item in enumerate(items)}
        for name in self._counts:
            own = [
                why
                for index, why in misfits.items()
                if case_of(items[index]).get("routing") == name
            ]
            if own and all(own):
                raise UsageError(str(own[0]))
        for why in dict.fromkeys(filter(None, misfits.values())):
            terminal.warn(f"warning: {why}, so that layer is not measured with it")
        return [item for index, item in enumerate(items) if not misfits[index]]

    def _misfit(self, case: Case) -> str | None:
        if (found := self._counts.get(str(case.get("routing")))) is None:
            return None
        (path, counts), experts = found, int(case["experts"]) * int(case["ep_size"])
        if len(counts) != experts:
            listed = counted(len(counts), "expert")
            return f"{path} has counts for {listed}, but the layer has {experts}"
        if (used := sum(map(bool, counts))) < int(case["top_k"]):
            hit = counted(used, "expert")
            return f"{path} sends tokens to {hit}, but each token needs {case['top_k']}"
        return None


def _read_counts(path: Path) -> list[int]:
    """Read counts from JSON, from one row or column of numbers, or from a table's column."""
    text = read_text(path).strip()
    if not text.startswith(("[", "{")):
        return _from_table(text, path)
    if isinstance(given := parse_json(text, path), dict):
        return _by_expert([(f"{path}, key {key}", key, str(item)) for key, item in given.items()])
    return [_count(str(item), f"{path}, item {i}") for i, item in enumerate(given, 1)]


def _from_table(text: str, path: Path) -> list[int]:
    try:
        table = TextTable(text, path, Columns(_names_of, [("count",)]))
    except NoHeaderError:
        return _without_header(text, path)
    names = _names_of(table.titles)
    rows = [(f"{path}, line {row.line}", row.cells + [""] * len(names)) for row in table.rows()]
    table.warn_of_skipped()
    counts = names.index("count")
    if "expert" not in names:
        return [_count(cells[counts], place) for place, cells in rows]
    return _by_expert([(at, cells[names.index("expert")], cells[counts]) for at, cells in rows])


def _names_of(titles: Iterable[str]) -> list[str | None]:
    """Find the counts and the experts. Beside the counts, one other column numbers the experts."""
    words = [title.strip(" *`#").lower() for title in titles]
    names: list[str | None] = [None] * len(words)
    if found := [words.index(word) for word in _COLUMNS if word in words]:
        names[found[0]] = "count"
        others = [index for index in range(len(words)) if index != found[0]]
        named = [index for index in others if words[index].startswith("expert")]
        if named or len(others) == 1:
            names[(named or others)[0]] = "expert"
    return names


def _without_header(text: str, path: Path) -> list[int]:
    """Read numbers in one row, or in one column."""
    lines = {n: line.strip() for n, line in enumerate(text.split("\n"), 1) if line.strip(" ,;\t")}
    if not lines:
        raise UsageError(f"{path} holds no counts")
    delimiter = next((mark for mark in "\t;," if mark in text), " ")
    rows = dict(
        zip(
            lines,
            csv.reader(lines.values(), delimiter=delimiter, skipinitialspace=True),
            strict=False,
        )
    )
    if len(rows) > 1 and any(len(row) > 1 for row in rows.values()):
        raise UsageError(f"{path} has several columns; give the one to use the title `count`")
    return [_count(item, f"{path}, line {n}") for n, row in rows.items() for item in row]


def _by_expert(entries: list[tuple[str, str, str]]) -> list[int]:
    """List the counts by expert, from entries of place, expert and count in any order.

    An expert that is left out got no token.
    """
    counts: dict[int, int] = {}
    for place, name, count in entries:
        expert = _whole(name, place, "an expert's number", _MOST_EXPERTS)
        if expert in counts:
            raise UsageError(f"{place}: expert {expert} has a count already")
        counts[expert] = _count(count, place)
    return [counts.get(expert, 0) for expert in range(max(counts, default=-1) + 1)]


def _count(text: str, place: str) -> int:
    return _whole(text, place, "a count of tokens", _MOST_TOKENS)


def _whole(text: str, place: str, meaning: str, most: int) -> int:
    return whole_number(text.strip(), f"{place}: {meaning} is {text.strip()[:40]!r}", 0, most)
