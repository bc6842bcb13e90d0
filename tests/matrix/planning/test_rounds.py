"""Rounds, methods and compiling ahead, with real workers."""

import csv
import sys

import pytest

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.results import Method
from narrowbench.harness.worker.precompile.helper import openers_first
from narrowbench.matrix import cli
from narrowbench.matrix.planning.rounds import in_rounds
from narrowbench.matrix.planning.timing_methods import choose_method
from tests.support import ON_CPU, checkout_with_kernels, contenders, narrowbench, records, script

KERNELS = ["run", "torch", "--impl", "test/*", *ON_CPU]


def test_environments_alternate_and_each_rival_goes_first_in_turn():
    cells = [
        Cell(env=env, suite="s", op="o", case={"m": m}, impl=impl)
        for env, m, impl in ["x1a", "x1b", "x1c", "x2a", "x2b", "x2c", "y1d"]
    ]
    plan = in_rounds(cells, 3)
    assert [
        " ".join(f"{c.env}{c.case['m']}{c.impl}" for c in plan if c.round == turn)
        for turn in (1, 2, 3)
    ] == [
        "x1a x1b x1c x2a x2b x2c y1d",
        "y1d x1b x1c x1a x2b x2c x2a",
        "x1c x1a x1b x2c x2a x2b y1d",
    ]


@pytest.mark.slow
def test_each_round_has_a_fresh_process_and_the_report_has_an_interval(tmp_path):
    root, out = checkout_with_kernels(tmp_path, "correct", "correct"), tmp_path / "out"
    result = narrowbench(*KERNELS, "--shape=16x256x256", "--rounds=2", "--out", out, root=root)

    rows = contenders(out)
    assert result.returncode == 0
    assert [(row["round"], row["impl"][5]) for row in rows] == [
        (1, "0"),
        (1, "1"),
        (2, "1"),
        (2, "0"),
    ]
    assert rows[0]["process"] == rows[1]["process"] != rows[2]["process"] == rows[3]["process"]
    for line in csv.DictReader((out / "report.csv").read_text().splitlines()):
        assert line["rounds"] == "2"
        assert float(line["time_low_us"]) < float(line["time_us"]) < float(line["time_high_us"])
    assert "no interval" not in result.stderr


def test_an_environment_that_cannot_start_is_tried_once_for_all_rounds(tmp_path):
    python = script(tmp_path / "python", f"echo tried >> {tmp_path}/tries; exit 7")
    options = ["--quick", "--suite=fp8-quant", "--device=cpu", "--rounds=3", "--python", python]
    result = narrowbench("run", "torch", *options, "--out", tmp_path / "out")

    assert (tmp_path / "tries").read_text() == "tried\n"
    assert result.stderr.count("could not run") == 1
    assert [row["status"] for row in contenders(tmp_path / "out")] == ["error"] * 6


@pytest.mark.parametrize("timer", ["graph", "host"])
def test_a_timer_that_repeats_calls_says_that_its_cache_is_warm(timer):
    assert choose_method("cuda", timer, None, None) == Method(
        timer=timer, cache="warm", power="burst"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--timer graph --cache cold", "its cache is always warm"),
        ("--device cpu --timer trace", "--timer trace needs a GPU"),
        ("--device cpu --power sustained", "--power sustained needs a GPU"),
        ("--rounds 0", "--rounds"),
        ("--jobs 0", "--jobs"),
        ("torch+mine", "add --python torch-2.16.0+mine=PATH"),
        (f"torch+mine --python {sys.executable}", "add --python torch-2.16.0+mine=PATH"),
        ("torch+../x", "unknown environment"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message, capsys):
    assert cli.main(["run", "torch", *options.split()]) == 2
    assert message in capsys.readouterr().err


SHAPES = [f"--shape={m}x128x128" for m in (1, 2, 3, 4)]


@pytest.mark.slow
def test_helpers_compile_once_and_the_worker_tunes_alone(tmp_path, private_cache):
    root = checkout_with_kernels(tmp_path, "compiles")
    first, second = (
        narrowbench(*KERNELS, *SHAPES, "--jobs=2", "-v", "--out", tmp_path / name, root=root)
        for name in ("first", "second")
    )

    assert (first.returncode, second.returncode) == (0, 0), first.stderr
    for pattern, author in (("*.cubin", "helper"), ("*.best_config", "worker")):
        found = {int(file.stem): file.read_text() for file in private_cache.rglob(pattern)}
        # By M: the timed shapes, and the probes'.
        assert found == dict.fromkeys([1, 2, 3, 4, 37, 72, 1093], author)
    assert "compiled 8 of 8 cells" in first.stderr
    assert " compiled " not in second.stderr


@pytest.mark.slow
def test_two_environments_compile_side_by_side_before_either_is_timed(tmp_path, private_cache):
    root = checkout_with_kernels(tmp_path, "compiles")
    options = [*SHAPES, "--jobs=4", "--out", tmp_path / "out"]
    done = narrowbench(
        *KERNELS, "torch+mine", f"--python=torch+mine={sys.executable}", *options, root=root
    )
    assert done.returncode == 0, done.stderr
    assert " compiled " in done.stderr.partition("existing runner")[0]
    assert {file.read_text() for file in private_cache.rglob("*.cubin")} == {"helper"}


@pytest.mark.slow
def test_helpers_compile_while_the_workers_of_several_rounds_import(tmp_path, private_cache):
    root = checkout_with_kernels(tmp_path, "compiles")
    options = [*SHAPES, "--jobs=2", "--rounds=2", "-v", "--out", tmp_path / "out"]
    done = narrowbench(*KERNELS, *options, root=root)
    assert done.returncode == 0, done.stderr
    meanwhile = done.stderr.partition("workers side by side")[2].partition("existing runner")[0]
    assert "compiled 8 of 8 cells" in meanwhile
    for pattern, author in (("*.cubin", "helper"), ("*.best_config", "worker")):
        assert {file.read_text() for file in private_cache.rglob(pattern)} == {author}


@pytest.mark.slow
def test_a_helper_that_finds_the_gpu_full_tries_again(tmp_path, private_cache):
    root = checkout_with_kernels(tmp_path, "compiles_when_there_is_room")
    narrowbench(*KERNELS, *SHAPES, "--jobs=2", "--out", tmp_path / "out", root=root)
    assert {file.read_text() for file in private_cache.rglob("*.cubin")} == {"helper"}


@pytest.mark.slow
def test_more_helpers_start_when_all_are_held_up(tmp_path, private_cache):
    root = checkout_with_kernels(tmp_path, "holds_up_two_helpers")
    narrowbench(*KERNELS, *SHAPES, "--jobs=2", "--out", tmp_path / "out", root=root)
    assert [file.read_text() for file in private_cache.rglob("[234].cubin")] == ["helper"] * 3


def test_helpers_begin_with_one_cell_of_each_implementation():
    cells = [
        Cell(env="e", suite="s", op="fp8-quant", case={"m": m, "k": 128}, impl=impl)
        for impl, m in (("a", 1), ("b", 1), ("a", 2), ("b", 2), ("late", 2), ("late", 3))
    ]
    order = [(cell.impl, cell.case["m"]) for cell in openers_first(cells)]
    assert order == [("a", 1), ("b", 1), ("late", 2), ("a", 2), ("b", 2), ("late", 3)]


@pytest.mark.slow
def test_helpers_compile_the_partial_tiles_while_one_is_held_up(tmp_path, private_cache):
    root = checkout_with_kernels(tmp_path, "compiles_one_slowly")
    shapes = [*SHAPES[1:], "--shape=128x128x128"]
    narrowbench(*KERNELS, *shapes, "--jobs=2", "--out", tmp_path / "out", root=root)
    assert [file.read_text() for file in private_cache.rglob("124.cubin")] == ["helper"]


@pytest.mark.slow
def test_a_kernel_that_kills_or_hangs_a_helper_still_gets_its_own_row(tmp_path):
    root = checkout_with_kernels(tmp_path, "correct", "segfaults", "hangs", "correct")
    out = tmp_path / "out"
    narrowbench(*KERNELS, SHAPES[0], "--jobs=2", "--timeout=6", "--out", out, root=root)

    assert [row["status"] for row in contenders(out)] == ["ok", "error", "timeout", "ok"]
    assert {row["status"] for row in records(out, "measurement", role="ceiling")} == {"ok"}
