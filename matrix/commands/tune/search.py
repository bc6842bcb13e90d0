"""Find a grid's fastest tile from a small part of it. This measures nothing: it asks for timings.

Compiling costs more than timing, so the field grows only around its leaders. Each shape of tile
starts with one depth of pipeline and one grouping. The best shapes get the other depths, and the
best of those the other groupings and their neighbours. Then the field is halved, while the samples
of those that stay are doubled.
"""

import statistics
from collections import defaultdict
from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace

from narrowbench.harness.records.tiles import Tile

_FIRST_SAMPLES, _FIRST_STAGES = 3, 3
_SHAPES_KEPT, _TILES_KEPT, _CLIMBERS, _MOST_CLIMBS = 12, 4, 2, 4
_HALVED_FROM, FINALISTS = 16, 2


@dataclass(frozen=True)
class Rung:
    tiles: list[Tile]
    samples: int


Timings = dict[Tile, list[float]]  # A tile that failed is absent.
Search = Generator[Rung, Timings, list[Tile]]


def search(grid: list[Tile], default: Tile) -> Search:
    """Search a grid for its fastest tiles, as a generator.

    Send it the timings of each rung that it yields. It returns all that ran, fastest first.
    """
    field, shapes = _Field(), defaultdict[Tile, list[Tile]](list)
    for tile in grid:
        shapes[_shape(tile)].append(tile)

    def seed(own: list[Tile]) -> Tile:
        return min(own, key=lambda t: (abs(t.stages - _FIRST_STAGES), abs(t.group - default.group)))

    seeds = [seed(own) for own in shapes.values()]
    yield from field.enter([*seeds, *(tile for tile in grid if tile == default)])

    # A shorter pipeline may fit where the first did not.
    retried = [replace(tile, stages=tile.stages - 1) for tile in seeds if tile not in field.times]
    leaders = field.ranked()[:_SHAPES_KEPT]
    yield from field.enter([t for t in grid if t in retried] + _varied(grid, leaders, "stages"))
    yield from field.enter(_varied(grid, field.ranked()[:_TILES_KEPT], "group"))
    for _ in range(_MOST_CLIMBS):
        climbers = field.ranked()[:_CLIMBERS]
        yield from field.enter(t for t in grid if any(_is_beside(t, other) for other in climbers))

    kept, samples = field.ranked()[:_HALVED_FROM], _FIRST_SAMPLES
    while len(kept) > FINALISTS:
        samples *= 2
        yield from field.time(kept, samples)
        kept = [tile for tile in field.ranked() if tile in kept][: max(FINALISTS, len(kept) // 2)]
    return list(dict.fromkeys([*kept, *field.ranked()]))


class _Field:
    def __init__(self) -> None:
        self.times: Timings = {}
        self._entered: set[Tile] = set()

    def enter(self, tiles: Iterable[Tile]) -> Generator[Rung, Timings, None]:
        new = [tile for tile in dict.fromkeys(tiles) if tile not in self._entered]
        self._entered.update(new)
        yield from self.time(new, _FIRST_SAMPLES)

    def time(self, tiles: list[Tile], samples: int) -> Generator[Rung, Timings, None]:
        # An empty rung is yielded too, so that searches which run side by side stay in step.
        timings = yield Rung(tiles, samples)
        for tile in tiles:
            earlier = self.times.pop(tile, [])
            if tile in timings:
                self.times[tile] = earlier + timings[tile]

    def ranked(self) -> list[Tile]:
        return sorted(self.times, key=lambda tile: statistics.median(self.times[tile]))


def _shape(tile: Tile) -> Tile:
    return replace(tile, group=0, stages=0)


def _varied(grid: list[Tile], tiles: list[Tile], axis: str) -> list[Tile]:
    blanked = {replace(tile, **{axis: 0}) for tile in tiles}
    return [tile for tile in grid if replace(tile, **{axis: 0}) in blanked]


def _is_beside(tile: Tile, other: Tile) -> bool:
    """Tell whether two tiles differ on just one axis.

    A size must differ by a factor of two, and anything else may by any amount.
    """
    changed = [
        pair
        for pair in zip(vars(tile).values(), vars(other).values(), strict=True)
        if len({*pair}) > 1
    ]
    is_resized = (tile.m, tile.n, tile.k) != (other.m, other.n, other.k)
    return len(changed) == 1 and (not is_resized or max(changed[0]) == 2 * min(changed[0]))
