"""The grid, and the search on made-up timings."""

import random
import statistics
from dataclasses import replace

from narrowbench.harness.records.tiles import Tile
from narrowbench.matrix.commands.tune.grid import grid
from tests.matrix.commands.tune.made_up import H100, outcomes, play, true_times


def test_the_search_comes_within_3_percent_of_the_best_from_a_tenth_of_the_grid():
    behind, tiles, calls = zip(*outcomes(range(20)), strict=True)
    assert max(behind) < 0.03
    assert statistics.mean(tiles) < 0.1
    assert max(calls) < 0.005


def test_a_shape_whose_first_pipeline_does_not_fit_can_still_win():
    tiles, draw = grid(H100, 4096), random.Random(0)
    times, odd = true_times(tiles, draw), Tile(256, 32, 256, 1, 8, 2)
    times = {t: time for t, time in times.items() if replace(t, group=1, stages=2) != odd}
    ranking, _, _ = play(tiles, times | {odd: 50}, draw, default=Tile(16, 64, 128, 1, 4, 3))
    assert ranking[0] == odd


def test_a_search_in_which_every_tile_fails_ends_with_none():
    assert play(grid(H100, 1), {}, random.Random(0))[0] == []


def test_block_scales_rule_out_tiles_that_are_deeper_than_a_block():
    assert {tile.k for tile in grid(replace(H100, format="fp8-block"), 64)} == {64, 128}
    assert {tile.k for tile in grid(H100, 64)} == {64, 128, 256}


def test_the_grid_leaves_out_what_the_gpu_or_the_tokens_cannot_fill():
    deep, wide = Tile(128, 128, 256, 1, 8, 4), Tile(128, 256, 64, 1, 4, 2)
    assert deep in grid(H100, 4096)
    assert deep not in grid(replace(H100, format="bf16"), 4096)
    assert wide not in grid(H100, 4096)
    assert wide in grid(replace(H100, capability="10.0"), 4096)
    assert [max(tile.m for tile in grid(H100, m)) for m in (1, 64, 65, 129)] == [64, 64, 128, 256]
