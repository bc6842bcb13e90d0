"""`--set routing=FILE`: how many tokens a user saw go to each expert."""

import csv
import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.routing import BUILT_IN, counts_file
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import parse_json, read_text

_Item = TypeVar("_Item")
_COLUMNS = ("count", "counts", "tokens")


class Routings:
    def __init__(self) -> None:
        self._counts: dict[str, tuple[Path, list[int]]] = {}

    @property
    def files(self) -> dict[str, bytes]:
        items = self._counts.items()
        return {counts_file(name): json.dumps(counts).encode() for name, (_, counts) in items}

    def named(self, text: str) -> str:
        """A file is named after its counts, so that results from other counts are kept apart."""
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
        return [item for index, item in enumerate(items) if not misfits[index]]

    def _misfit(self, case: Case) -> str | None:
        if (found := self._counts.get(str(case.get("routing")))) is None:
            return None
        (path, counts), experts = found, int(case["experts"]) * int(case["ep_size"])
        if len(counts) != experts:
            return f"{path} has counts for {len(counts)} experts, but the layer has {experts}"
        if (used := sum(map(bool, counts))) < int(case["top_k"]):
            return f"{path} sends tokens to {used} experts, but each token needs {case['top_k']}"
        return None


def _read_counts(path: Path) -> list[int]:
    """A JSON list, or numbers in one row or one column, or a table with a column of counts."""
    text = read_text(path).strip()
    if text.startswith("["):
        return [
            _count(str(item), f"{path}, item {i}")
            for i, item in enumerate(parse_json(text, path), 1)
        ]
    delimiter = next((mark for mark in "\t;," if mark in text), " ")
    table = csv.reader(text.splitlines(), delimiter=delimiter, skipinitialspace=True)
    rows = [(line, row) for line, row in enumerate(table, start=1) if any(map(str.strip, row))]
    if not rows:
        raise UsageError(f"{path} holds no counts")
    header = [name.strip().lower() for name in rows[0][1]]
    if column := next((header.index(name) + 1 for name in _COLUMNS if name in header), None):
        rows = [(line, row[column - 1 : column] or [""]) for line, row in rows[1:]]
    elif len(rows) > 1 and any(len(row) > 1 for _, row in rows):
        raise UsageError(f"{path} has several columns; give the one to use the title `count`")
    return [_count(item, f"{path}, line {line}") for line, row in rows for item in row]


def _count(text: str, place: str) -> int:
    if not (number := re.fullmatch(r"([0-9]{1,15})(\.0*)?", text.strip())):
        raise UsageError(f"{place}: {text.strip()!r} is not a count of tokens")
    return int(number[1])
