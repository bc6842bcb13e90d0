"""Tile files under the engines' rule of the nearest key, and the forks that compile tiles."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from narrowbench.harness.records.tiles import MOST_TOKENS, Schedule, Span, Tile, TileChoice
from narrowbench.harness.worker.precompile.forks import in_forks

SMALL, LARGE, OURS = (Tile(m, 64, 128, 1, 4, 3).entry for m in (16, 64, 32))
WITH_TMA = LARGE | {"USE_TMA": True}


def schedule(downs):
    spans = [
        Span(1, 64, TileChoice(SMALL, downs[0])),
        Span(65, MOST_TOKENS, TileChoice(LARGE, downs[1])),
    ]
    return Schedule(variable="V", up_path="up", down_path="down", spans=spans)


def nearest(text, tokens):
    table = json.loads(text)
    return table[min(table, key=lambda key: abs(int(key) - tokens))]


@given(st.lists(st.tuples(st.integers(1, 100), st.integers(0, 30)), max_size=3))
def test_a_tile_serves_its_spans_and_every_other_count_keeps_both_its_tiles(spans):
    tuned = before = schedule([{"USE_TMA": False}, WITH_TMA])
    for first, more in spans:
        tuned = tuned.with_tile(Tile.of(OURS), first, first + more)
    files = tuned.files()
    for tokens in (*range(1, 140), 10**6):
        is_ours = any(first <= tokens <= first + more for first, more in spans)
        wanted = TileChoice(OURS, OURS) if is_ours else before.at(tokens)
        assert TileChoice(nearest(files["up"], tokens), nearest(files["down"], tokens)) == wanted


def test_an_engine_with_no_second_file_gets_none():
    assert list(schedule([None, None]).with_tile(Tile.of(OURS), 5, 9).files()) == ["up"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_compiler_that_fails_crashes_or_hangs_costs_one_variant(tmp_path):
    def work(name):
        (tmp_path / name).write_text(str(os.getpid()))
        if name == "raises":
            raise ValueError("no such instruction")
        if name == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "hangs":
            time.sleep(600)

    names, beats = ["a", "hangs", "raises", "b", "crashes", "c", "a"], []
    assert in_forks(work, names, 2, 3, lambda: beats.append(1)) == {
        "raises": "ValueError: no such instruction",
        "crashes": "the compiler ended with status -9",
        "hangs": "the compiler took over 3 s",
    }
    pids = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert (set(pids), bool(beats)) == (set(names), True)
    assert not any(Path("/proc", pid).exists() for pid in pids.values())
