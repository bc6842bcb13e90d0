"""What the host decides, given answers that are made up in its own process."""

import json
import random
from dataclasses import replace

import pytest

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.tile_jobs import (
    Compile,
    Compiled,
    Describe,
    Described,
    LoadFiles,
    TileOutcome,
)
from narrowbench.harness.records.tiles import MOST_TOKENS, Schedule, Span, Tile, TileChoice
from narrowbench.matrix.base.errors import NarrowbenchError
from narrowbench.matrix.commands.tune import _find_tiles, grid, steps
from narrowbench.matrix.commands.tune.evaluator import TileEvaluator
from narrowbench.matrix.commands.tune.layers import TuningTarget

DEFAULT, FAST, NEXT = (Tile(m, 64, 128, 1, 4, 3) for m in (16, 32, 64))
BEFORE = Schedule(
    variable="TILES",
    up_path="up.json",
    down_path="down.json",
    spans=[Span(1, MOST_TOKENS, TileChoice(DEFAULT.entry))],
)


@pytest.fixture(autouse=True)
def small_grid(monkeypatch):
    axes = {"m": (16, 32, 64), "n": (64,), "k": (128,), "group": (1,), "warps": (4,)}
    monkeypatch.setattr(grid, "AXES", axes | {"stages": (2, 3)})


class Workers:
    """`act` may give a time, or a status that fails the attempt."""

    def __init__(self, act=lambda tile, tokens, depth, process: None, loads=True):
        self.act, self.loads, self.process, self.schedule = act, loads, 0, BEFORE

    def renew(self):
        self.process += 1

    def ask(self, request):
        match request:
            case Describe():
                return Described(schedule=self.schedule, library=None, gpu=None, shared_bytes=None)
            case Compile():
                return Compiled(faults=[None] * len(request.trials))
            case LoadFiles():
                self.schedule = read(request.files["up.json"]) if self.loads else BEFORE
                return TileOutcome(status="ok")
        tokens = request.trial.cell.case["m"]
        tile = request.trial.tile or Tile.of(self.schedule.at(tokens).up)
        result = self.act(request.trial.tile, tokens, request.depth, self.process)
        if isinstance(result, str):
            return TileOutcome(status=result, reason="planted")
        time = result or {DEFAULT: 100, FAST: 50, NEXT: 70}.get(tile, 120)
        return TileOutcome(status="ok", samples_us=[time] * request.samples, launched=[tile])


def read(text):
    """The first key opens a span, and so does each whose tile differs from the last."""
    spans = []
    for key, entry in json.loads(text).items():
        if not spans or spans[-1].choice.up != entry:
            spans[-1:] = [replace(span, last=int(key) - 1) for span in spans[-1:]]
            spans.append(Span(int(key), MOST_TOKENS, TileChoice(entry)))
    return replace(BEFORE, spans=spans)


def written(workers, *tokens):
    """The spans in the file that do not have the default tile."""
    cases = ({"m": m, "format": "bf16"} for m in tokens)
    cells = [Cell(env="e", suite="moe", op="moe", case=case, impl="i") for case in cases]
    evaluator = TileEvaluator(workers)
    files = _find_tiles(evaluator, [steps.open_layer(evaluator, TuningTarget("experts", cells))], 3)
    spans = read(files["up.json"]).spans if files else []
    return [(s.first, s.last, Tile.of(s.choice.up)) for s in spans if s.choice.up != DEFAULT.entry]


def test_powers_of_two_leave_no_gap_and_a_lone_count_rules_no_distant_one():
    assert written(Workers(), 1, 2, 4, 8, 1024) == [(1, 12, FAST), (769, 1536, FAST)]


def test_close_counts_share_the_distance_between_them():
    assert [steps.reach([90, 100, 110], m) for m in (90, 100, 110)] == [
        (68, 95),
        (96, 105),
        (106, 165),
    ]


def test_a_tile_that_fails_the_check_at_one_count_is_written_for_none():
    def act(tile, tokens, depth, process):
        return "wrong" if (tile, tokens, depth) == (FAST, 64, "check") else None

    assert written(Workers(act), 16, 64) == [(13, 24, NEXT), (49, 96, NEXT)]


@pytest.mark.parametrize("where", [(64, "time", 2), (96, "recheck", 3)], ids=["afresh", "an end"])
def test_a_winner_that_goes_wrong_later_is_not_written(where):
    def act(*attempt):
        return "wrong" if attempt == (FAST, *where) else None

    assert written(Workers(act), 16, 64) == []


def test_a_span_stops_short_of_an_end_where_the_default_is_faster():
    def act(tile, tokens, depth, process):
        return 110 if tile == FAST and tokens > 64 else None

    assert written(Workers(act), 64) == [(49, 64, FAST)]


@pytest.mark.parametrize("afresh_us", [[100, 100, 100], [99.5, 99.5, 99.5], [80, 95, 110]])
def test_a_lead_that_is_gone_tiny_or_noisy_in_fresh_processes_is_no_gain(afresh_us):
    def act(tile, tokens, depth, process):
        return afresh_us[process - 1] if tile and process else None

    assert written(Workers(act), 64) == []


def test_an_equal_tile_is_seldom_taken_for_a_gain():
    draw = random.Random(0)
    workers = [Workers(lambda *_: draw.gauss(100, 1)) for _ in range(100)]
    assert sum(bool(written(own, 64)) for own in workers) <= 5


def test_nothing_is_written_if_the_engine_does_not_load_it():
    with pytest.raises(NarrowbenchError, match="would not take effect"):
        written(Workers(loads=False), 64)


@pytest.mark.parametrize("forced", [None, DEFAULT], ids=["as it chooses", "forced"])
def test_nothing_is_written_if_the_engines_own_tile_is_wrong(forced):
    with pytest.raises(NarrowbenchError, match=r"the engine's own tile .*planted"):
        written(Workers(lambda tile, *_: "wrong" if tile == forced else None), 64)


def test_a_default_that_only_a_probe_exposes_at_one_count_is_not_called_as_good():
    def act(tile, tokens, depth, process):
        return "wrong" if (tile, tokens, depth) == (None, 64, "check") else None

    with pytest.raises(NarrowbenchError, match=r"the engine's own tile fails at m=64.*planted"):
        written(Workers(act), 16, 64)
