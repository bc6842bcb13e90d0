"""The table that `tune` prints."""

import pytest

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.tiles import Tile
from narrowbench.matrix.commands.tune.findings import Count
from narrowbench.matrix.commands.tune.output import _row


@pytest.mark.parametrize(
    ("span", "written"),
    [((1, 1), "for 1"), ((1, 3), "for 1 to 3"), (None, "no: the default is as good")],
)
def test_the_last_column_gives_the_token_counts_that_a_tile_serves(span, written):
    count = Count(
        cell=Cell(env="toy", suite="moe", op="moe", case={"m": 1}, impl="toy/triton"),
        default=Tile(16, 128, 128, 1, 4, 3),
        grid=[],
        best=Tile(16, 32, 128, 1, 4, 3),
        default_us=[30, 31],
        best_us=[26, 27],
        span=span,
    )
    assert _row(count)[-1] == written
