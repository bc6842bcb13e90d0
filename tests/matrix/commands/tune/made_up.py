"""Made-up timings with the features of real ones. `python -m` this to see how the search does.

Each axis has a best value, pairs of axes pull on each other, and each tile has a quirk of its own,
which no search can foresee. Some tiles fail, and every sample is noisy.
"""

import itertools
import math
import random
import statistics

from narrowbench.matrix.commands.tune.grid import AXES, Limits, grid
from narrowbench.matrix.commands.tune.search import search

# What one step from the best value costs, as a share of the time.
STEEPNESS = {"m": 0.15, "n": 0.1, "k": 0.06, "group": 0.01, "warps": 0.08, "stages": 0.03}
PULL, QUIRK, NOISE, OUTLIERS, FAILING = 0.03, 0.01, 0.01, 0.05, 0.05
# vLLM's tuner replays a graph of ten calls 15 times, for each tile.
VENDOR_CALLS = 150
H100 = Limits(format="fp8-tensor", shared_bytes=227 << 10, capability="9.0")


def true_times(tiles, draw):
    def steps(tile):
        return {axis: values.index(getattr(tile, axis)) for axis, values in AXES.items()}

    centre = steps(draw.choice(tiles))
    slopes = {axis: slope * draw.uniform(0.3, 2) for axis, slope in STEEPNESS.items()}
    sizes = [axis for axis in AXES if axis != "group"]
    pulls = {pair: draw.gauss(0, PULL) for pair in itertools.combinations(sizes, 2)}

    def time(tile):
        off = {axis: step - centre[axis] for axis, step in steps(tile).items()}
        alone = sum(slopes[axis] * abs(off[axis]) ** 1.5 for axis in off)
        paired = sum(pull * off[first] * off[second] for (first, second), pull in pulls.items())
        return 100 * math.exp(alone + paired + draw.gauss(0, QUIRK))

    return {tile: time(tile) for tile in tiles if draw.random() > FAILING}


def play(tiles, times, draw, default=None):
    """Give the ranking, the tiles that were compiled, and the number of calls."""

    def sample(tile):
        return times[tile] * math.exp(draw.gauss(0, NOISE)) * (1 + (draw.random() < OUTLIERS))

    own, compiled, calls = search(tiles, default or draw.choice(tiles)), set(), 0
    rung = next(own)
    while True:
        compiled.update(rung.tiles)
        calls += len(rung.tiles) * (rung.samples + 1)  # One more is judged.
        ran = (tile for tile in rung.tiles if tile in times)
        try:
            rung = own.send({tile: [sample(tile) for _ in range(rung.samples)] for tile in ran})
        except StopIteration as end:
            return end.value, compiled, calls


def outcomes(seeds):
    """For each: how far the winner is behind the best, and the shares of tiles and of calls."""
    tiles, whole = grid(H100, 4096), math.prod(map(len, AXES.values()))
    for draw in map(random.Random, seeds):
        times = true_times(tiles, draw)
        ranking, compiled, calls = play(tiles, times, draw)
        behind = times[ranking[0]] / min(times.values()) - 1
        yield behind, len(compiled) / whole, calls / (whole * VENDOR_CALLS)


if __name__ == "__main__":
    behind, tiles, calls = zip(*outcomes(range(200)), strict=True)
    for limit in (0, 0.01, 0.03):
        print(f"within {limit:.0%} of the best: {sum(x <= limit for x in behind)} of {len(behind)}")
    print(f"at worst {max(behind):.1%} behind")
    print(f"tiles {statistics.mean(tiles):.1%}, calls {statistics.mean(calls):.2%}")
