"""Tiles of an engine's Triton kernel for experts, and the files that assign them to token counts.

A file's keys are token counts, and an engine takes the tile of the nearest key, however far away.
So a tile is confined to a span of counts by a key at each end, with the neighbours' keys beside.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

# An engine is asked about each count up to this one. Its last answer stands for all larger ones.
MOST_TOKENS = 1 << 15
FORMATS = ("bf16", "fp8-block", "fp8-channel", "fp8-tensor")  # Those that the kernel is tuned for.
RECORD_FILE = "tuning.json"  # Beside the tile files, it says how they were found.
_NAMES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
_TRITONS_DEFAULTS = {"num_warps": 4, "num_stages": 3}
_FILE_PATH = re.compile(r"(\w+/)*\w[^/\0]*\.json")

Entry = dict[str, Any]  # A tile as a file holds it. An engine's own may have further settings.


@dataclass(frozen=True, order=True)
class Tile:
    m: int
    n: int
    k: int
    group: int
    warps: int
    stages: int

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> "Tile":
        whole = {**_TRITONS_DEFAULTS, **entry}
        return cls(*(whole[name] for name in _NAMES))

    @property
    def entry(self) -> Entry:
        return dict(zip(_NAMES, astuple(self), strict=True))

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} g{self.group} w{self.warps} s{self.stages}"


@dataclass(frozen=True)
class TileChoice:
    """What an engine takes for the layer's two products."""

    up: Entry
    down: Entry | None = None  # None where the engine has no second file.


@dataclass(frozen=True)
class Span:
    first: int
    last: int
    choice: TileChoice


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """One layer's tiles at every token count, and where its engine looks for them."""

    variable: str  # It names a folder, to which the paths are relative.
    up_path: str
    down_path: str
    spans: list[Span]

    def at(self, tokens: int) -> TileChoice:
        return next((span for span in self.spans if tokens <= span.last), self.spans[-1]).choice

    def with_tile(self, tile: Tile, first: int, last: int) -> "Schedule":
        """Give the schedule with this tile for both products, from `first` to `last` tokens.

        No other count changes.
        """
        new = TileChoice(tile.entry, self.at(first).down and tile.entry)
        before = [replace(s, last=min(s.last, first - 1)) for s in self.spans if s.first < first]
        after = [replace(s, first=max(s.first, last + 1)) for s in self.spans if s.last > last]
        return replace(self, spans=_joined([*before, Span(first, last, new), *after]))

    def files(self) -> dict[str, str]:
        """Give the text of each tile file, by its path."""
        ends = (end for span in self.spans for end in (span.first, span.last))
        choices = {tokens: self.at(tokens) for tokens in ends if tokens < MOST_TOKENS}
        tables = {
            self.up_path: {tokens: choice.up for tokens, choice in choices.items()},
            self.down_path: {tokens: c.down for tokens, c in choices.items() if c.down},
        }
        return {path: json.dumps(keys, indent=4) + "\n" for path, keys in tables.items() if keys}


@dataclass(frozen=True, kw_only=True)
class TunedTiles:
    """The files that `tune` wrote, and what they are for."""

    env: str
    gpu: str | None
    variable: str
    files: dict[str, str]  # Their texts, by their paths within the folder.

    def __post_init__(self) -> None:
        # They may come from anyone's results, and a worker writes them out.
        if not (self.variable.isidentifier() and all(map(is_tile_path, self.files))):
            raise ValueError("tiles need a variable's name, and JSON files within their folder")


def is_tile_path(path: str) -> bool:
    return bool(_FILE_PATH.fullmatch(path))


def write_tile_files(files: dict[str, str], folder: Path) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def spans_of(choose: Callable[[int], TileChoice]) -> list[Span]:
    return _joined(Span(tokens, tokens, choose(tokens)) for tokens in range(1, MOST_TOKENS + 1))


def _joined(spans: Iterable[Span]) -> list[Span]:
    runs = (list(run) for _, run in itertools.groupby(spans, lambda span: span.choice))
    return [replace(run[0], last=run[-1].last) for run in runs]
