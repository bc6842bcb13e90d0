"""`--set routing=FILE`: how many tokens a user saw go to each expert."""

import contextlib
import csv
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.routing import BUILT_IN, counts_file
from narrowbench.harness.records.text import counted
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import parse_json, read_text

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
    """JSON, or numbers in one row or one column, or a table with a column of counts."""
    text = read_text(path).strip()
    if not text.startswith(("[", "{")):
        return _from_table(text, path)
    if isinstance(given := parse_json(text, path), dict):
        return _by_expert([(f"{path}, key {key}", key, str(item)) for key, item in given.items()])
    return [_count(str(item), f"{path}, item {i}") for i, item in enumerate(given, 1)]


def _from_table(text: str, path: Path) -> list[int]:
    delimiter = next((mark for mark in "\t;," if mark in text), " ")
    table = csv.reader(text.splitlines(), delimiter=delimiter, skipinitialspace=True)
    rows = {f"{path}, line {n}": row for n, row in enumerate(table, 1) if any(map(str.strip, row))}
    if not rows:
        raise UsageError(f"{path} holds no counts")
    (_, first), *body = rows.items()
    header = [name.strip().lower() for name in first]
    if (counts := next((header.index(name) for name in _COLUMNS if name in header), None)) is None:
        if body and any(len(row) > 1 for row in rows.values()):
            raise UsageError(f"{path} has several columns; give the one to use the title `count`")
        return [_count(item, place) for place, row in rows.items() for item in row]
    body = [(place, row + [""] * len(header)) for place, row in body]
    others = [index for index in range(len(header)) if index != counts]
    named = [index for index in others if header[index].startswith("expert")]
    if not named and len(others) != 1:
        return [_count(row[counts], place) for place, row in body]
    return _by_expert([(place, row[(named or others)[0]], row[counts]) for place, row in body])


def _by_expert(entries: list[tuple[str, str, str]]) -> list[int]:
    """From places, experts and counts, in any order. An expert that is left out got no token."""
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
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(text)) <= most and number.is_integer():
            return int(number)
    raise UsageError(f"{place}: {text.strip()!r} is not {meaning}")
